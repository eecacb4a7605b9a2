"""Real worker processes: crashes, runaways, kills, and what is left afterwards."""

import asyncio
import gc
import io
import math
import os
import signal
import subprocess
import sys
import threading
from contextlib import closing

import anyio
import mlx.core as mx
import psutil
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx.utils import tree_flatten

from maskloop import AnswerError, Choice, ConstraintError, Json, Regex, Runtime, StructuralTag, UnavailableError, limits
from maskloop.engine.backends.mlx.forward import MlxForward
from maskloop.engine.loop import Engine
from maskloop.engine.protocol import Feed, Open
from maskloop.grammar.protocol import Sampling, SequenceSpec, Unconstrained
from maskloop.grammar.spec.constraint import resolve
from maskloop.process import throttle
from tests.support import tiny
from tests.support.workers import AMBIGUOUS, DIGITS, chain, doubling, endless_mask, is_alive, remote, until


async def beside_a_stream(runtime, action):
    """Runs `action` in the middle of an answer, and checks that the answer doesn't change."""
    options = {"output": DIGITS, "temperature": 1, "seed": 1}
    async with runtime.stream("go", **options) as stream:
        await anext(stream)
        await action()
        _ = [chunk async for chunk in stream]
    assert stream.result.value == (await runtime.generate("go", **options)).value


@given(st.lists(st.tuples(st.sampled_from(["accept", "accept", "rollback"]), st.integers(0, 999)), max_size=12))
def test_a_remote_matcher_agrees_with_a_local_one(pool, compile_, moves):
    output = Regex("(ab|cd)+(, (ab)+)?")
    local, far = compile_(output).matcher(), remote(pool, output).matcher()
    for move, number in moves:
        mask = local.mask()
        assert (far.mask(), far.complete) == (mask, local.complete)
        allowed = [token for token in range(tiny.EOS) if mask[token // 8] >> token % 8 & 1]
        argument = allowed[number % len(allowed)] if move == "accept" else number % (len(local.tokens) + 1)
        getattr(local, move)(argument)
        getattr(far, move)(argument)
        if local.tokens:
            assert far.complete_without(1) == local.complete_without(1)
    far.close()


def test_a_token_that_the_grammar_rejects_fails_the_next_question(pool):
    with closing(remote(pool, DIGITS).matcher()) as matcher, pytest.raises(ConstraintError, match="rejects token 33"):
        matcher.accept(33) and matcher.mask()


async def test_a_mask_that_runs_away_is_demoted_and_is_killed_when_abandoned_though_its_worker_is_shared(pool):
    for warm in pool.family.workers:
        warm.kill()
    grammar = remote(pool, AMBIGUOUS)
    innocent, guilty = grammar.matcher(), endless_mask(grammar)
    first = innocent.mask()
    asking = asyncio.ensure_future(asyncio.to_thread(guilty.mask))
    (worker,) = await until(pool.family.busy)
    await until(lambda: worker.nice() > pool.family.supervisor.nice())
    guilty.close()
    with pytest.raises(UnavailableError):
        await asking
    await until(lambda: not is_alive(worker))
    assert innocent.mask() == first
    innocent.close()


def test_a_mask_past_its_deadline_is_refused_and_only_that_answer_is_remembered(pool, monkeypatch):
    grammar = remote(pool, AMBIGUOUS)
    with monkeypatch.context() as patch:
        patch.setattr(limits, "MASK_SECONDS", 0.05)
        with pytest.raises(ConstraintError, match=r"first 5000 tokens took over 0\.05 s"):
            endless_mask(grammar).mask()
    with pytest.raises(ConstraintError, match=r"took over 0\.05 s"):
        endless_mask(grammar).mask()
    with closing(grammar.matcher()) as other:
        assert other.mask()


async def test_bad_schemas_are_refused_by_name_and_others_go_on(runtime):
    async def send_them():
        for schema, fault in [
            ({"properties": {"a": {"type": "text"}}}, "at /properties/a/type: it must be one of"),
            ({"type": "string", "pattern": "(a"}, "the pattern '.a' doesn't compile"),
            ({"type": "string", "pattern": "(" * 200_000 + "a" + ")" * 200_000}, "nested too deeply"),
        ]:
            with pytest.raises(ConstraintError, match=fault):
                await runtime.generate("go", output=schema)

    await beside_a_stream(runtime, send_them)


async def test_a_crash_or_a_glutton_ends_its_own_request_and_is_remembered(folder, family, worker_limits, monkeypatch):
    worker_limits(WORKER_STACK_BYTES=256 * limits.KIB, WORKER_BYTES=100 * limits.MIB)
    monkeypatch.setattr(limits, "COMPILE_SECONDS", 200)
    nested = StructuralTag({"format": {"type": "grammar", "grammar": "root ::= " + '("a" ' * 900 + ")?" * 900}})
    awful = [(nested, "crashed the grammar engine"), (Regex("ab" * 400_000), "too much memory")]

    async def send_them():
        for output, fault in awful:
            with pytest.raises(ConstraintError, match=fault):
                await runtime.generate("go", output=output)

    async with Runtime.open(folder) as runtime:
        await beside_a_stream(runtime, send_them)
        family.supervisor.suspend()  # So nothing can be compiled again.
        await send_them()
        family.supervisor.resume()


async def test_a_compile_stops_using_the_cpu_at_its_deadline_or_once_abandoned(folder, family, monkeypatch):
    async with Runtime.open(folder) as runtime:
        request = asyncio.ensure_future(runtime.generate("go", output=chain(10_000)))
        (worker,) = await until(family.busy)
        request.cancel()
        await until(lambda: not is_alive(worker))
        assert (await runtime.generate("go", output=Choice(["small"]))).value == "small"
        with monkeypatch.context() as patch:
            patch.setattr(limits, "COMPILE_SECONDS", 0.05)
            with pytest.raises(ConstraintError, match=r"took over 0\.05 s"):
                await runtime.generate("go", output=chain(3000))
        assert (await runtime.generate("go", output=Choice(["after"]))).value == "after"
        processes = [family.supervisor, *family.workers]
    assert not any(map(is_alive, processes))


async def test_a_stuck_mask_holds_up_nobody_and_cancelling_kills_it(folder, family):
    async with Runtime.open(folder) as runtime:
        async with runtime.stream("go", output=Regex("[a-z]{300}")) as stuck:
            await anext(stuck)
            (worker,) = family.workers
            worker.suspend()
            await beside_a_stream(runtime, lambda: runtime.generate("go", max_tokens=5))
        await until(lambda: not is_alive(worker))


async def test_killing_the_workers_or_their_supervisor_changes_no_answer(folder, family):
    async def kill_workers():
        for worker in family.workers:
            worker.kill()

    async def kill_supervisor():
        supervisor, workers = family.supervisor, family.workers
        supervisor.kill()
        await until(lambda: not any(map(is_alive, workers)))

    async with Runtime.open(folder) as runtime:
        await beside_a_stream(runtime, kill_workers)
        await beside_a_stream(runtime, kill_supervisor)


async def test_a_supervisor_that_fails_to_start_again_is_tried_anew(folder, family, tmp_path, monkeypatch):
    async with Runtime.open(folder) as runtime:
        family.supervisor.kill()
        with monkeypatch.context() as patch:
            (tmp_path / "xgrammar.py").write_text("import os; os.abort()")
            patch.syspath_prepend(tmp_path)
            with pytest.raises(UnavailableError, match="try later"):
                await runtime.generate("go", output=Choice(["a"]))
        assert (await runtime.generate("go", output=Choice(["a"]))).value == "a"


def test_a_dead_worker_sends_the_program_no_sigpipe(pool):
    matcher, heard = remote(pool, DIGITS).matcher(), []
    first = matcher.mask()
    for worker in (workers := pool.family.workers):
        worker.kill()
    psutil.wait_procs(workers)
    before = signal.signal(signal.SIGPIPE, lambda *_: heard.append(True))
    try:
        assert (matcher.mask(), heard) == (first, [])
    finally:
        signal.signal(signal.SIGPIPE, before)
        matcher.close()


async def test_the_programs_own_threads_hold_up_no_typed_answer(runtime):
    limiter = anyio.to_thread.current_default_thread_limiter()
    for token in range(count := int(limiter.available_tokens)):
        limiter.acquire_on_behalf_of_nowait(token)
    try:
        assert (await runtime.generate("go", output=bool)).value in (True, False)
    finally:
        for token in range(count):
            limiter.release_on_behalf_of(token)


async def test_a_request_is_not_read_behind_a_far_larger_one(runtime):
    go_on, arrived = threading.Event(), threading.Event()

    class Stuck(dict):
        def items(self):
            arrived.set()
            go_on.wait()
            return super().items()

    huge = asyncio.create_task(runtime.generate("go", output={"examples": [0] * 100_000, "default": Stuck()}))
    try:
        await until(arrived.is_set)
        assert (await runtime.generate("go", output={"const": 1, "examples": [0] * 5000})).value == 1
    finally:
        huge.cancel()
        go_on.set()


async def test_a_final_check_that_never_ends_is_an_answer_error(runtime, monkeypatch):
    monkeypatch.setattr(limits, "QUICK_CHECK_SECONDS", 0.01)
    monkeypatch.setattr(limits, "CHECK_SECONDS", 0.05)
    with pytest.raises(AnswerError, match=r"checking the answer took over 0\.05 s") as caught:
        await runtime.generate("go", output=doubling(40), logit_bias={ord("n"): 99})
    assert caught.value.text == "null"


@pytest.mark.parametrize(
    ("source", "reason"), [("raise ImportError('a bad wheel')", "a bad wheel"), ("import os; os.abort()", "crashed")]
)
async def test_without_xgrammar_plain_requests_work(folder, tmp_path, monkeypatch, source, reason):
    (tmp_path / "xgrammar.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    async with Runtime.open(folder) as runtime:
        with pytest.raises(UnavailableError, match=f"xgrammar.*{reason}"):
            await runtime.generate("go", output=Json())
        assert (await runtime.generate("go", max_tokens=2)).usage.completion_tokens == 2


async def test_no_worker_outlives_a_parent_that_is_killed_even_if_a_fork_holds_its_sockets(tmp_path):
    (script := tmp_path / "unguarded.py").write_text(f"""
import os, sys
from maskloop.grammar.workers.messages import Build, Check
from maskloop.grammar.workers.client import WorkerClient
from maskloop.grammar.workers.pool import Pool
from maskloop.grammar.protocol import GrammarSpec, Vocabulary
from maskloop.grammar.spec.constraint import resolve

pool, spec = Pool(), resolve({doubling(40)}).spec
pool.start(Vocabulary([b"1"], frozenset()))
client = WorkerClient(pool, spec)
built = client.call(Build(spec), 60)
if not (fork := os.fork()):
    os._exit(len(sys.stdin.read()))
print(fork, flush=True)
client.call(Check(built, "1"), 600)
""")
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:  # noqa: ASYNC220
        fork = int(parent.stdout.readline())
        ours = [process for process in psutil.Process(parent.pid).children(recursive=True) if process.pid != fork]
        assert len(ours) == 2
        worker = ours[-1]
        idle = worker.cpu_times().user
        await until(lambda: worker.cpu_times().user > idle + 0.2)  # It is deep in the check.
        parent.send_signal(signal.SIGKILL)
        assert parent.wait() == -signal.SIGKILL
        await until(lambda: not any(map(is_alive, ours)))


async def test_distinct_schemas_leave_the_cache_workers_sockets_and_threads_bounded(folder, family, monkeypatch):
    monkeypatch.setattr(limits, "GRAMMAR_CACHE_BYTES", 50_000)
    async with Runtime.open(folder) as runtime:
        await runtime.generate("go", max_tokens=1)
        sockets, threads = psutil.Process().num_fds(), threading.active_count()
        results = await asyncio.gather(*(runtime.generate("go", output={"const": number}) for number in range(200)))
        assert [result.value for result in results] == list(range(200))
        assert 25_000 < runtime.stats().grammar_cache_bytes <= 50_000
        await until(lambda: len(family.workers) <= limits.IDLE_WORKERS)
        await until(lambda: psutil.Process().num_fds() <= sockets and threading.active_count() <= threads)


def test_pending_operations_do_not_grow_with_the_answer(vocabulary):
    def states():
        return [part.state for part in (engine.rows[0].cache.own | engine.rows[0].cache.state.parts).values()]

    def pending():
        graph = io.StringIO()
        mx.export_to_dot(graph, *(array for _, array in tree_flatten(states()) if isinstance(array, mx.array)))
        return graph.getvalue().count("->")

    engine = Engine(MlxForward(tiny.model("qwen3_5", num_hidden_layers=8), asynchronous=True), vocabulary)
    endless = Sampling(logit_bias={tiny.EOS: -99, tiny.END: -99})
    engine.step(
        [Open(0, SequenceSpec(prompt=(1, 2), max_tokens=999, guide=Unconstrained(), sampling=endless))], [Feed(0, 2)]
    )
    early = pending()
    for _ in range(100):
        engine.step([], [Feed(0, 1)])
    assert (engine.rows[0].answered, pending()) == (101, early)


def test_a_large_constraint_is_read_in_spells_and_no_further_once_unwanted(monkeypatch):
    rests = []
    monkeypatch.setattr(throttle, "_rest", rests.append)
    small, large = chain(10), chain(2000)
    wide = pydantic.create_model("Wide", **{f"f{i}": (str, "") for i in range(100)})

    def read(output, spells, rivals, wanted=lambda: True):
        return throttle.within(spells, lambda: resolve(output), lambda: rivals, wanted)

    assert (read(small, 1, rivals=1), read(large, math.inf, rivals=0)) == (resolve(small), resolve(large))
    assert not rests
    assert read(large, 1, rivals=1) is read(wide, 1, rivals=1) is None
    assert read(large, math.inf, rivals=1, wanted=lambda: len(rests) < 4) is None
    assert len(rests) == 4


def test_reading_a_wide_schema_ages_nothing_towards_a_full_garbage_collection():
    wide = chain(10_000)
    gc.collect()
    before = gc.get_stats()[1:]
    resolve(wide)
    assert gc.get_stats()[1:] == before


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs cores to set aside")
def test_workers_leave_the_model_cores_of_its_own(pool):
    remote(pool, DIGITS)
    (cores,) = {frozenset(worker.cpu_affinity()) for worker in pool.family.workers}
    assert cores < os.sched_getaffinity(0)
