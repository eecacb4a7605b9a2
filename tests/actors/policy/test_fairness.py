"""Seats and memory are shared between callers, and between each caller's calls."""

import asyncio
import math
from collections import Counter
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskloop import Regex, limits
from maskloop.actors.policy.admission import LogprobBytes, Seat, SeatClaim, next_seated
from maskloop.actors.policy.fairness import FairQueue, Party
from maskloop.runtime.bulk import one_call
from tests.support import tiny
from tests.support.gated import in_tokens, start

LONG = {"max_tokens": 40, "temperature": 1, "logit_bias": {tiny.EOS: -math.inf, tiny.END: -math.inf}}


async def steps(engine, count):
    """Lets so many more steps run."""
    goal = len(engine.log) + count
    while len(engine.log) < goal:  # noqa: ASYNC110
        await asyncio.sleep(0)


@pytest.mark.parametrize("token_budget", [10_000, 300], ids=["short of seats", "short of memory"])
@pytest.mark.parametrize("output", [None, {"type": "string", "minLength": 80}])
async def test_a_call_for_many_answers_makes_way_for_another_and_its_answers_stay_the_same(rig, token_budget, output):
    async with rig(token_budget=token_budget) as (runtime, engine, _):
        with one_call(runtime, (), 20) as greedy:
            samples = [start(greedy, output=output, seed=seed, **LONG) for seed in range(20)]
            await steps(engine, 5)
            await start(runtime, "x" * 30, output=output and Regex("ab"))
            assert not any(sample.done() for sample in samples)
            together = await asyncio.gather(*samples)
        alone = [await start(runtime, output=output, seed=seed, **LONG) for seed in (5, 15)]
        assert [together[5].text, together[15].text] == [result.text for result in alone]


async def test_generate_many_makes_way_for_a_single_request(rig):
    async with rig() as (runtime, engine, _):
        many = runtime.generate_many(enumerate(["hello"] * 20), raw=True, **LONG)
        first = asyncio.ensure_future(anext(many))
        await steps(engine, 5)
        await start(runtime)
        assert not first.done()
        await first
        await many.aclose()


async def test_a_caller_gains_no_seats_by_making_more_calls_or_by_changing_its_salt(rig):
    async with rig() as (runtime, engine, _):
        with ExitStack() as calls:
            greedy = [calls.enter_context(one_call(runtime, ("greedy",), 1)) for _ in range(limits.SIMULATED_ROWS)]
            requests = [start(each, cache_salt=str(number), **LONG) for number, each in enumerate(greedy)]
            await steps(engine, 8)
            other = calls.enter_context(one_call(runtime, ("other",), limits.SIMULATED_ROWS))
            requests += [start(other, **LONG) for _ in range(limits.SIMULATED_ROWS)]
            await steps(engine, 8)
            assert Counter(row <= limits.SIMULATED_ROWS for row in engine.log[-1]) == {True: 8, False: 8}
            await asyncio.gather(*requests)


async def test_with_more_callers_than_seats_they_take_turns(rig):
    async with rig() as (runtime, engine, _):
        with ExitStack() as stack:
            calls = [
                stack.enter_context(one_call(runtime, (str(number),), 3)) for number in range(limits.SIMULATED_ROWS + 1)
            ]
            busy = [start(call, max_tokens=8, logit_bias=LONG["logit_bias"]) for call in calls[1:] for _ in range(3)]
            await steps(engine, 3)
            await start(calls[0], max_tokens=1)
            assert sum(request.done() for request in busy) <= 2 * limits.SIMULATED_ROWS
            await asyncio.gather(*busy)


async def test_a_large_request_waits_for_one_answer_of_a_call_and_not_for_all(rig):
    async with rig(token_budget=220) as (runtime, engine, _):
        with one_call(runtime, (), 8) as greedy:
            busy = [start(greedy, "y" * 60, **LONG | {"max_tokens": 10}) for _ in range(8)]
            await steps(engine, 3)
            await start(runtime, "x" * 180, max_tokens=1)
            assert sum(request.done() for request in busy) <= 4
            await asyncio.gather(*busy)


async def test_requests_of_one_caller_are_not_interrupted_for_each_other(rig):
    async with rig() as (runtime, engine, _):
        requests = [start(runtime, **LONG) for _ in range(limits.SIMULATED_ROWS + 1)]
        await steps(engine, 20)
        assert engine.fed(limits.SIMULATED_ROWS + 1) == 0
        await asyncio.gather(*requests)


def equal_parts(total, wants):
    """The oracle: deal seats one at a time, round and round, to whoever wants more."""
    parts = [0] * len(wants)
    while sum(parts) < min(total, sum(wants)):
        parts[min((index for index, want in enumerate(wants) if parts[index] < want), key=parts.__getitem__)] += 1
    return sorted(parts)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 20)), min_size=1, max_size=8))
def test_whatever_the_order_of_arrival_seats_end_up_in_equal_parts(calls):
    queues, claims, budget = FairQueue(), [], in_tokens(10**6)
    for number, (caller, answers) in enumerate(calls):
        for _ in range(answers):
            claims.append(SeatClaim(len(claims), Party((caller,), number), 1, 1))
            queues.add(claims[-1].path, claims[-1])
        while chosen := next_seated(queues, [c for c in claims if c.seat], 16, budget, LogprobBytes()):
            queues.discard(chosen[0].path, chosen[0], had_turn=True)
            chosen[0].seat = Seat.ORDINARY
            for debtor in chosen[1]:
                debtor.seat = None
                queues.add(debtor.path, debtor, first=True)

    def seats(owned):
        return sum(claim.seat is not None for claim in claims if owned(claim.party))

    by_caller = {name: seats(lambda party, name=name: party.caller == (name,)) for name in "abc"}
    wants = [sum(answers for caller, answers in calls if caller == name) for name in "abc"]
    assert sorted(by_caller.values()) == equal_parts(16, wants)
    for name, total in by_caller.items():
        own = {number: answers for number, (caller, answers) in enumerate(calls) if caller == name}
        held = [seats(lambda party, number=number: party.call == number) for number in own]
        assert sorted(held) == equal_parts(total, list(own.values()))
