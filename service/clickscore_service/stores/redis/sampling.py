"""A sample of the keys that each shard holds under a prefix, and what it says about a shard that holds too few."""

import asyncio
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from clickscore_service.stores.redis.address import Node, RedisAddress
from clickscore_service.stores.redis.topologies import REDIS_ERRORS

ENOUGH_KEYS = 200  # for a shard. More still notices one that is partly refilled, and takes longer to find

_KEYS_PER_STEP = 1000  # Redis answers nobody else during a step
_STEP_SECONDS = 1.0
_LEAST_CHANCE = 1e-6  # of calling a sound shard emptied. Lower needs more records to tell
_HASH_TAG = re.compile(rb"\{[^}]")


@dataclass
class KeySample:
    node: Node | None
    slots: int
    cursor: int = 0
    keys: set[bytes] = field(default_factory=set)
    is_complete: bool = False
    error: Exception | None = None

    async def scan(self, address: RedisAddress, prefix: str, most_steps: int, enough: int = ENOUGH_KEYS) -> None:
        """Go on from the cursor."""
        if self.is_complete or self.error or len(self.keys) >= enough:
            return
        connection, pattern = address.connection(self.node), re.sub(r"[][*?\\]", r"\\\g<0>", prefix) + "*"
        try:
            for _ in range(most_steps):
                async with asyncio.timeout(_STEP_SECONDS):
                    await connection.send_command("SCAN", self.cursor, "MATCH", pattern, "COUNT", _KEYS_PER_STEP)
                    cursor, keys = await connection.read_response()
                self.keys.update(keys)
                self.cursor, self.is_complete = int(cursor), not int(cursor)
                if self.is_complete or len(self.keys) >= enough:
                    break
        except REDIS_ERRORS as error:
            self.error = error
        finally:
            await connection.disconnect(nowait=True)


def emptied(samples: Sequence[KeySample]) -> set[Node | None]:
    """The shards that hold under half of their share of the keys, and fewer than chance explains.

    Keys are spread over the slots by a hash, unless they have hash tags. The chance is Chernoff's bound.
    """
    total, slots, nodes = sum(len(each.keys) for each in samples), sum(each.slots for each in samples), set()
    for sample in samples:
        due, held = sample.slots / slots, len(sample.keys) / (total or 1)
        if sample.is_complete and total and held < due / 2:
            divergence = (held and held * math.log(held / due)) + (1 - held) * math.log((1 - held) / (1 - due))
            if math.exp(-total * divergence) < _LEAST_CHANCE:
                nodes.add(sample.node)
    return set() if nodes and any(_HASH_TAG.search(key) for each in samples for key in each.keys) else nodes
