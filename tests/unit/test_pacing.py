"""Refusals leave time for answers."""

import asyncio
from types import SimpleNamespace

import pytest

from clickscore_service.batching.accept_backoff import accept_backoff
from clickscore_service.http import pacing


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(pacing, "monotonic", lambda: now.seconds)
    return (now := SimpleNamespace(seconds=100.0))


def test_refusals_of_a_fixed_pool_take_a_small_share_of_the_time(clock):
    async def refusals_in_a_second():
        pacer, held, count = pacing.RefusalPacer(), [], 0
        for tick in range(200):
            held = [turn for turn in held if not turn.done()]
            while len(held) < 400:  # each connection comes back as soon as it is refused
                held += filter(None, [pacer.delay(0.00001)])
                count += tick >= 100
            clock.seconds += 0.01
            pacer._release()
        return count

    assert 0.05 < asyncio.run(refusals_in_a_second()) * 0.00005 < 0.1


def test_refusals_are_prompt_while_few_and_for_a_pool_that_grows(clock):
    async def check():
        pacer = pacing.RefusalPacer()
        for _ in range(3000):
            clock.seconds += 1 / 3000
            assert pacer.delay(0.00001) is None
        held = list(filter(None, (pacer.delay(0.00001) for _ in range(1000))))
        for opened in (100, 0, 20):  # the first were waiting to be accepted already
            assert held and not any(turn.done() for turn in held)
            accept_backoff.accepted += opened
            pacer._release()
        assert all(turn.done() for turn in held)

    asyncio.run(check())
