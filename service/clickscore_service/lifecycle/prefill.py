"""Fill a new version's caches with what the served one is asked for most, in the gaps between requests."""

from contextlib import suppress
from itertools import islice
from typing import Any

from clickscore.errors import InputError
from clickscore_service.features.assembler import FeatureAssembler
from clickscore_service.inference.engine import InferenceEngine
from clickscore_service.lifecycle.idle import IdleWaiter

_KEYS_PER_STEP = 64


async def prefill(
    lookup: FeatureAssembler,
    engine: InferenceEngine,
    context: dict[str, Any],
    served: FeatureAssembler,
    gaps: IdleWaiter,
) -> None:
    """`context` is any that has every feature inline. It may be cut short at any point."""
    hot = {entity: own.hottest() for entity, own in served.fetcher.caches.items() if entity in lookup.fetcher.caches}
    while wanted := {entity: keys for entity in hot if (keys := list(islice(hot[entity], _KEYS_PER_STEP)))}:
        await lookup.fetcher.read(wanted)
        await gaps.next()
        if engine.towers and (ads := next(filter(None, map(wanted.get, lookup.bare_entities)), None)):
            with suppress(InputError):  # a key is not all that this version's candidates need
                engine.fill_towers(await lookup.encode(await lookup.gather(context, ads)))
            await gaps.next()
