"""Whose fault a slow compile or mask is, and who waits for it. The workers are real."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import anyio
import psutil
import pytest

from maskloop import Choice, ConstraintError, Json, OverloadedError, Runtime, UnavailableError, limits
from maskloop.actors.compile import CompileActor
from maskloop.actors.messages import Compiled, Labelled, Mailbox, WantGrammar
from maskloop.grammar.protocol import GrammarSpec
from maskloop.grammar.workers import client
from tests.support.workers import DIGITS, chain, is_alive, remote, until


@pytest.fixture
def waited(monkeypatch):
    """The longest that a call has waited on the clock since this list was last cleared, as its one item."""
    longest, check = [], client.Deadline.check

    def checking(self):
        longest[:] = [max([*longest, self._waited])]
        check(self)

    monkeypatch.setattr(client.Deadline, "check", checking)
    return longest


async def test_a_compile_that_gets_no_cpu_for_longer_than_its_deadline_still_succeeds(
    folder, family, monkeypatch, waited
):
    monkeypatch.setattr(limits, "COMPILE_SECONDS", 0.3)
    async with Runtime.open(folder) as runtime:
        await runtime.generate("go", output=Choice(["warm"]))
        for worker in (workers := family.workers):
            worker.suspend()
        waited.clear()
        request = asyncio.ensure_future(runtime.generate("go", output=Choice(["late"])))
        await until(lambda: request.done() or waited > [0.6])
        for worker in workers:
            worker.resume()
        assert (await request).value == "late"
        assert waited > [0.6]


async def test_a_compile_whose_worker_stands_still_makes_way_for_another(folder, family):
    async with Runtime.open(folder) as runtime:
        await runtime.generate("go", output=Choice(["warm"]))
        for worker in family.workers:
            worker.suspend()
        requests = [runtime.generate("go", output=Choice([text])) for text in ("first", "second")]
        assert [result.value for result in await asyncio.gather(*requests)] == ["first", "second"]


async def test_a_worker_that_never_gets_cpu_is_given_up_and_its_constraint_is_not_blamed(folder, family, monkeypatch):
    async with Runtime.open(folder) as runtime:
        await runtime.generate("go", output=Choice(["warm"]))
        for worker in family.workers:
            worker.suspend()
        with monkeypatch.context() as patch:
            patch.setattr(limits, "CLOCK_FACTOR", 0.01)
            patch.setattr(limits, "LEAST_CLOCK_SECONDS", 0.1)
            with pytest.raises(UnavailableError, match="the machine is too busy"):
                await runtime.generate("go", output=Choice(["late"]))
        assert (await runtime.generate("go", output=Choice(["late"]))).value == "late"


async def test_a_mask_that_gets_no_cpu_for_longer_than_its_deadline_still_comes(pool, monkeypatch, waited):
    with closing(remote(pool, DIGITS).matcher()) as matcher:
        first = matcher.mask()
        monkeypatch.setattr(limits, "MASK_SECONDS", 0.1)
        for worker in (workers := pool.family.workers):
            worker.suspend()
        waited.clear()
        asking = asyncio.ensure_future(asyncio.to_thread(matcher.mask))
        await until(lambda: asking.done() or waited > [0.3])
        for worker in workers:
            worker.resume()
        assert await asking == first


def test_a_time_when_the_program_stood_still_hardly_counts_on_the_clock(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(client.time, "monotonic", lambda: clock[0])
    waiting = client.Deadline(psutil.Process().pid, 10)
    clock[0] += 8 * 3600
    waiting.check()
    with pytest.raises(UnavailableError):  # noqa: PT012
        for _ in range(200):
            clock[0] += 1
            waiting.check()
    assert clock[0] - 8 * 3600 == waiting.clock_seconds


async def test_a_constraint_is_not_blamed_for_the_memory_of_all_the_workers(folder, family, worker_limits):
    worker_limits(WORKERS_BYTES=20 * limits.MIB)
    async with Runtime.open(folder) as runtime:
        with pytest.raises(OverloadedError, match="grammar workers hold their limit"):
            await runtime.generate("go", output=chain(10_000))
        assert runtime.stats().grammar_cache_bytes == 0


async def test_a_supervisor_that_was_too_slow_to_start_is_tried_again(folder, worker_limits, tmp_path, monkeypatch):
    worker_limits(WORKER_START_SECONDS=1)
    with monkeypatch.context() as patch:
        (tmp_path / "slow").mkdir()
        (tmp_path / "slow/xgrammar.py").write_text("import signal; signal.pause()")
        patch.syspath_prepend(tmp_path / "slow")
        async with Runtime.open(folder) as runtime:
            (tmp_path / "slow/xgrammar.py").unlink()
            (tmp_path / "sitecustomize.py").unlink()
            assert (await runtime.generate("go", output=Json(), max_tokens=1)).usage.completion_tokens == 1


async def test_quick_compiles_pass_slow_ones_which_take_the_cpu_one_at_a_time(folder, family, monkeypatch):
    monkeypatch.setattr(limits, "COMPILE_SECONDS", 200)
    monkeypatch.setattr(limits, "COMPILE_TIERS", (0.05, 0.2))
    monkeypatch.setattr(limits, "COMPILE_SIZES", ())
    async with Runtime.open(folder) as runtime:
        slow = [asyncio.ensure_future(runtime.generate("go", output=chain(10_000 + more))) for more in range(3)]
        await until(lambda: runtime.stats().compiles == 3)
        assert (await runtime.generate("go", output=Choice(["first"]))).value == "first"
        (worker,) = await until(family.busy)
        assert (await runtime.generate("go", output=Choice(["second"]))).value == "second"
        assert (runtime.stats().compiles, family.busy()) == (3, [worker])  # It has lost none of its work.
        for request in slow:
            request.cancel()
        await until(lambda: not is_alive(worker))


async def test_slow_compiles_that_made_way_for_others_all_end(folder, monkeypatch):
    monkeypatch.setattr(limits, "COMPILE_TIERS", (0.02, 0.06))
    async with Runtime.open(folder) as runtime:
        outputs = [chain(400), chain(401) | {"enum": []}, chain(402), Choice(["a"])]
        requests = (runtime.generate("go", output=output, max_tokens=1) for output in outputs)
        outcomes = await asyncio.gather(*requests, return_exceptions=True)
        assert [isinstance(outcome, ConstraintError) or outcome.text for outcome in outcomes] == ["{", True, "{", "a"]


class Compiles:
    """A compiler on virtual time. A constraint's text is the seconds that it takes, and then a name."""

    def start(self, spec):
        work = SimpleNamespace(spent=0, suspend=lambda: None, close=lambda: None)

        async def run():
            await asyncio.sleep(0.02)
            work.spent += 0.02
            return SimpleNamespace(nbytes=1) if work.spent >= float(spec.text.split()[0]) else None

        work.run = run
        return work


@pytest.mark.parametrize(("others", "own", "longest"), [(5, 0.01, 0.2), (5, 0.1, 1), (0.9, 2, 20)])
async def test_a_caller_with_many_compiles_under_many_salts_keeps_nobody_waiting_for_them(
    maskloop_sim, others, own, longest
):
    actor, reply = CompileActor(1000), Mailbox()
    inbox = Labelled(actor.inbox, Compiles())
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(actor.run)
        for number in range(100):
            inbox.send(
                WantGrammar(number, GrammarSpec("regex", f"{others} {number}"), Mailbox(), False, ("a", str(number)))
            )
        await asyncio.sleep(1)
        began = anyio.current_time()
        inbox.send(WantGrammar(-1, GrammarSpec("regex", str(own)), reply, False, ("b", "")))
        while not isinstance(await reply.receive(), Compiled):
            pass
        tasks.cancel_scope.cancel()
    assert anyio.current_time() - began < longest
