"""The explorer: it clears the real actors, finds bugs that are planted in them, and its seeds replay."""

import asyncio
import inspect
import re
import sys
from collections import Counter
from contextlib import aclosing, suppress
from dataclasses import replace

import anyio
import pytest

from maskloop import Choice, MaskloopError, ModelError, Regex, limits, testing
from maskloop.runtime import device, host
from maskloop.testing import doubles, rig

DIGITS = Regex(r"\d+")


async def crowd(sim):
    """Six callers in a batch of four: shared compiles, a twin prompt, a slow reader, a timeout and a bulk job."""
    runtime = sim.runtime
    sim.script(lambda call: call.prompt)

    async def generate(prompt, after=0, **options):
        await asyncio.sleep(after)
        assert (await runtime.generate(prompt, describe=False, **options)).text == prompt

    async def read_slowly(prompt):
        async with runtime.stream(prompt, output=DIGITS) as stream:
            await asyncio.sleep(0.1)
            assert "".join([chunk.text async for chunk in stream]) == prompt

    async def in_bulk():
        async with aclosing(runtime.generate_many({"7": "7", "88888": "88888"}, output=DIGITS)) as outcomes:
            async for prompt, outcome in outcomes:
                assert outcome.text == prompt if not isinstance(outcome, MaskloopError) else sim.disturbed

    sim.start(generate("free text, for a while"))
    sim.start(generate("123456789", output=DIGITS))
    sim.start(generate("123456789", output=DIGITS, after=0.01))
    sim.start(generate("yes", output=Choice(["yes", "no"]), timeout=0.3))
    sim.start(read_slowly("5" * 28))
    sim.start(in_bulk())


@pytest.fixture
def short_reading(monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_CHUNKS", 2)


@pytest.mark.usefixtures("short_reading")
def test_two_thousand_schedules_leave_nothing_behind_and_change_no_survivors_answer():
    traces = []

    async def scenario(sim):
        traces.append(sim.trace)
        await crowd(sim)

    assert testing.explore(scenario, schedules=2000, cancels=0, rows=4) == 2001
    assert len({tuple((event.name, event.requests) for event in trace) for trace in traces}) > 1900
    seen, cancelled_in = Counter(), Counter()
    for trace in traces:
        phase = {}
        for event in trace:
            seen[event.name] += 1
            if event.name == "cancelled":
                cancelled_in[phase.get(event.requests)] += 1
            if "step" not in event.name:
                phase[event.requests] = event.name
    assert min(seen[name] for name in ("stop", "timeout", "step failed", "compile failed", "compile stopped")) > 20
    assert cancelled_in.keys() >= {"admission", "queue", "compile", "prefill", "decode", "paused", "delivery"}


@pytest.mark.usefixtures("short_reading")
def test_a_cancel_at_any_await_point_leaves_nothing_behind():
    assert testing.explore(crowd, schedules=0, cancels=10_000, rows=4) > 300


@pytest.mark.usefixtures("short_reading")
def test_a_budget_of_one_context_never_deadlocks_and_is_never_overrun(monkeypatch):
    monkeypatch.setattr(limits, "SLOW_TURN_SECONDS", 0.01)
    monkeypatch.setattr(limits, "SLOW_ROWS", 1)
    monkeypatch.setattr(limits, "GROWTH_AHEAD", 2)
    monkeypatch.setattr(limits, "GROWTH_REPORT", 2)
    monkeypatch.setattr(rig, "BUDGET", replace(rig.BUDGET, bytes=24))
    real_step, evictions = doubles.ScriptedEngine.step, []

    async def step(engine, changes, feeds, run):
        evictions.extend(change for change in changes if getattr(change, "evict", False))
        reports = await real_step(engine, changes, feeds, run)
        assert sum(len(row.spec.prompt) + row.answered - row.unfed for row in engine.rows.values()) <= 24
        return reports

    async def scenario(sim):
        async def read(prompt, output, max_tokens, pause):
            async with sim.runtime.stream(prompt, output=output, max_tokens=max_tokens) as stream:
                await asyncio.sleep(pause)
                assert "".join([chunk.text async for chunk in stream]) == prompt

        sim.script(lambda call: call.prompt)
        for index, max_tokens in enumerate([10, 10, None, 8, 10, None]):
            sim.start(read("1234" * 6, [DIGITS, Regex("[0-9]+"), None][index % 3], max_tokens, index % 2))

    monkeypatch.setattr(doubles.ScriptedEngine, "step", step)
    testing.explore(scenario, schedules=300, cancels=100, rows=4)
    assert len(evictions) > 300


def plant(monkeypatch, actor, *edits):
    """Gives the runtime an edited copy of that actor's source."""
    user = device if actor == "CompileActor" else host
    module = sys.modules[getattr(user, actor).__module__]
    source, namespace = inspect.getsource(module), {"__name__": module.__name__}
    for right, wrong in edits:
        assert source.count(right) == 1
        source = source.replace(right, wrong)
    exec(source, namespace)
    monkeypatch.setattr(user, actor, namespace[actor])


BUGS = {
    "a lost release": (
        "RequestActor",
        [
            (
                "self._others.compile, self._others.sizing):",
                "self._others.compile, self._others.sizing)[: 2 if self.row_phase is RowPhase.ADMISSION else 3]:",
            )
        ],
        r"left behind: \d reservation",
    ),
    "a cancelled compile that resolves to no grammar": (
        "CompileActor",
        [
            (
                "del entry.waiters[request]",
                "del entry.waiters[request]; self._slot and self._slot.grace.cancel()",
            ),
            ("self._set_aside(entry) if outcome is None else self._answer", "self._answer"),
            ("elif not isinstance(outcome, Exception)", "elif outcome and not isinstance(outcome, Exception)"),
        ],
        "got 'Sure! Here is some free text.', where the model under its constraint gives",
    ),
    "a step that awaits the compile": (
        "BatchStepActor",
        [
            (
                "not (self._step or self._unload):",
                "not (self._step or any(r.awaits_grammar for r in self.rows.values())):",
            )
        ],
        "is ready to run, but the step loop is waiting",
    ),
    "a failed compile that ends all who queue": (
        "CompileActor",
        [
            (
                "        self._queue.pop(entry.key, None)",
                """        for other in self._queue.values() if isinstance(outcome, Exception) else ():
            for request, reply in other.waiters.items():
                reply.send(Fault(request, _copy(outcome)))
        self._queue.pop(entry.key, None)""",
            )
        ],
        "failed, though no fault struck it",
    ),
}


@pytest.mark.parametrize(("actor", "edits", "breach"), BUGS.values(), ids=BUGS)
def test_a_planted_bug_is_found_and_its_seed_replays_it(monkeypatch, actor, edits, breach):
    plant(monkeypatch, actor, *edits)
    with pytest.raises(AssertionError, match=breach) as found:
        testing.explore(crowd, cancels=100, rows=4)
    trace, advice = found.value.__notes__
    seed = re.search(r"seed='(.+)'", advice)[1]
    with pytest.raises(AssertionError, match=breach) as replayed:
        testing.run(crowd, seed=seed, rows=4)
    assert replayed.value.__notes__[0] == trace


def test_a_seed_gives_one_trace_even_when_task_groups_are_cancelled():
    def trace_of(seed):
        async def scenario(sim):
            traces.append(sim.trace)
            with anyio.move_on_after(0.03):
                async with asyncio.TaskGroup() as tasks:
                    for number in range(8):
                        tasks.create_task(sim.runtime.generate(str(number)))

        traces = []
        testing.run(scenario, seed=seed)
        return traces[0]

    assert all(trace_of(seed) == trace_of(seed) != trace_of(seed + 1) for seed in range(1, 10))


async def detached(sim):
    await asyncio.shield(sim.runtime.generate("hello"))


async def keeps_a_lock(sim):
    lock = asyncio.Lock()

    async def handler():
        await lock.acquire()
        await sim.runtime.generate("hello")
        lock.release()

    sim.start(handler())
    sim.start(handler())


async def trusts_the_model(sim):
    text = None
    try:
        text = (await sim.runtime.generate("hello")).text
    except ModelError:
        text.strip()


@pytest.mark.parametrize(
    ("scenario", "error", "message"),
    [
        (detached, AssertionError, "request 1 runs on after its caller was cancelled"),
        (keeps_a_lock, AssertionError, "every task is waiting"),
        (trusts_the_model, AttributeError, "strip"),
    ],
)
def test_a_programs_own_bug_passes_the_quiet_run_and_is_found(scenario, error, message):
    testing.run(scenario)
    with pytest.raises(error, match=message):
        testing.explore(scenario)


def test_a_swallowed_cancellation_and_a_late_retry_are_found():
    async def swallows(sim):
        for _ in range(2):
            with suppress(BaseException):
                return await sim.runtime.generate("p")
        return None

    async def retries_late(sim):
        async def later():
            await asyncio.sleep(1)
            with suppress(MaskloopError):
                await sim.runtime.generate("p")

        task = asyncio.create_task(later())
        await asyncio.sleep(0.5)
        await task

    for scenario, breach in [(swallows, "swallowed its cancellation"), (retries_late, "runs on after its caller")]:
        testing.run(scenario)
        with pytest.raises(AssertionError, match=breach):
            testing.explore(scenario)


def test_a_handled_timeout_and_a_wrapped_error_raise_no_false_alarm():
    async def scenario(sim):
        try:
            value = (await sim.runtime.generate("p", output=Choice(["a"]), timeout=0.5)).value
        except TimeoutError:
            value = None
        except MaskloopError as error:
            raise RuntimeError("unavailable") from error
        assert value == "a" or sim.disturbed

    assert testing.explore(scenario, schedules=100) > 100


def test_sound_programs_raise_no_false_alarm():
    async def gathers(sim):
        await asyncio.gather(*(sim.runtime.generate(prompt, output=Choice(["a"])) for prompt in "xyz"))

    async def holds_and_cancels(sim):
        with sim.hold("compile"):
            first = sim.start(sim.runtime.generate("x", output=Choice(["a"])))
            await sim.reached("compile")
            await sim.cancel_in("queue", sim.runtime.generate("y", output=Choice(["b"])))
        assert (await first).value == "a"

    for scenario in (gathers, holds_and_cancels):
        assert testing.explore(scenario, schedules=60, cancels=100) > 80
