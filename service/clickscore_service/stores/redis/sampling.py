"""Sample the keys that each shard holds under a prefix, and find the shards that hold too few."""

import asyncio
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from clickscore_service.stores.redis.address import Node, RedisAddress
from clickscore_service.stores.redis.topologies import REDIS_ERRORS

KEYS_PER_SAMPLE = 200  # more still notices a shard that is partly refilled, and takes longer to find

_KEYS_PER_STEP = 1000  # that one SCAN looks at. More needs fewer round trips, and Redis answers nobody else meanwhile
_STEP_TIMEOUT_SECONDS = 1.0  # longer bears with a slower Redis, and holds up the reads that wait for the scan
_MAX_FALSE_ALARM_CHANCE = 1e-6  # of calling a sound shard emptied. Lower needs more records to tell
_HASH_TAG = re.compile(rb"\{[^}]")  # the start of a {tag}, which alone decides a key's slot


@dataclass
class KeySample:
    """The keys that a SCAN of one shard has found so far."""

    node: Node | None
    num_slots: int  # the shard's, which give its expected share of the keys
    cursor: int = 0
    keys: set[bytes] = field(default_factory=set)
    is_complete: bool = False  # the scan has been through the whole shard
    error: Exception | None = None  # what stopped it

    async def scan(
        self, address: RedisAddress, prefix: str, max_steps: int, enough_keys: int = KEYS_PER_SAMPLE
    ) -> None:
        """Scan on from the cursor, until there are `enough_keys` or for `max_steps`. A Redis error is kept, not raised.

        It uses a connection of its own, apart from the reads.
        """
        if self.is_complete or self.error or len(self.keys) >= enough_keys:
            return
        connection = address.connection(self.node)
        pattern = re.sub(r"[][*?\\]", r"\\\g<0>", prefix) + "*"  # escapes any glob characters in the prefix
        try:
            for _ in range(max_steps):
                async with asyncio.timeout(_STEP_TIMEOUT_SECONDS):
                    await connection.send_command("SCAN", self.cursor, "MATCH", pattern, "COUNT", _KEYS_PER_STEP)
                    cursor, keys = await connection.read_response()
                self.keys.update(keys)
                self.cursor, self.is_complete = int(cursor), not int(cursor)
                if self.is_complete or len(self.keys) >= enough_keys:
                    break
        except REDIS_ERRORS as error:
            self.error = error
        finally:
            await connection.disconnect(nowait=True)


def find_emptied_shards(samples: Sequence[KeySample]) -> set[Node | None]:
    """Return the fully scanned shards that hold under half of their share of the keys, and fewer than chance explains.

    A hash spreads keys over the slots, so a shard's count is binomial. By Chernoff's bound, the chance of so low a
    share among n keys is at most exp(-n KL(share, expected share)). Keys with hash tags are not spread, so if any has
    one, no shard is returned.
    """
    num_keys = sum(len(sample.keys) for sample in samples)
    num_slots = sum(sample.num_slots for sample in samples)
    nodes = set()
    for sample in samples:
        expected, share = sample.num_slots / num_slots, len(sample.keys) / (num_keys or 1)
        if sample.is_complete and num_keys and share < expected / 2:
            divergence = (1 - share) * math.log((1 - share) / (1 - expected))
            if share:
                divergence += share * math.log(share / expected)
            if math.exp(-num_keys * divergence) < _MAX_FALSE_ALARM_CHANCE:
                nodes.add(sample.node)
    return set() if nodes and any(_HASH_TAG.search(key) for sample in samples for key in sample.keys) else nodes
