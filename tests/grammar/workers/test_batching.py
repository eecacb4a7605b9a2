"""A step's mask requests, through the engine's channels and real workers."""

import os
import random
import select
import signal
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import pytest

from maskloop import ConstraintError, Regex, UnavailableError, limits
from maskloop.engine.backends.mlx.forward import MlxForward
from maskloop.engine.loop import Engine
from maskloop.engine.masks import MaskRequest, Masks
from maskloop.engine.protocol import Attach, Feed, Open
from maskloop.engine.thinking import ThinkingMatcher
from maskloop.grammar.match.guessing import PRIORS
from maskloop.grammar.protocol import (
    Directions,
    DraftPlan,
    GrammarPending,
    ReviewRequest,
    Sampling,
    SequenceSpec,
    Thought,
    Vocabulary,
)
from maskloop.grammar.workers.messages import Socket
from maskloop.grammar.workers.pool import Pool
from maskloop.grammar.workers.requests import reply_to
from tests.support import tiny
from tests.support.workers import AMBIGUOUS, DIGITS, Family, endless_mask, is_alive, remote, reply, until

MASK = MaskRequest()
DRAFT = MaskRequest(DraftPlan(b"", PRIORS, 0, 8))
PEOPLE = {
    "type": "array",
    "items": {"properties": {"name": {"enum": ["ab", "cd"]}, "age": {"type": "integer"}}, "required": ["name"]},
    "minItems": 9,
}


@pytest.fixture
def masks():
    with closing(Masks()) as opened:
        yield opened


@pytest.fixture
def open_(masks):
    """Opens a channel on a matcher, after the given tokens."""

    def open_channel(matcher, tokens=()):
        for token in tokens:
            matcher.accept(token)
        return channels.enter_context(closing(masks.open(matcher)))

    with ExitStack() as channels:
        yield open_channel


@pytest.fixture
def threads_started(monkeypatch):
    names, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: names.append(thread.name) or start(thread))
    return names


def worker_of(channel):
    """For a channel whose request is in a batch."""
    for thread in threading.enumerate():
        if thread.name == "maskloop-connect":
            thread.join()
    return psutil.Process(channel.work.ticket.connection._connection.worker_pid)


@pytest.mark.parametrize("grammars", [1, 3])
def test_a_step_sends_each_worker_one_message_and_needs_no_thread(
    pool, vocabulary, monkeypatch, threads_started, grammars
):
    def step(changes=()):
        reports = engine.step(changes, [Feed(row, 9) for row in range(12)])
        return sum(report.completion_tokens for report in reports)

    def counting(method):
        return lambda end, *arguments: writes.update([end]) or method(end, *arguments)

    for wait in ("MASK_LEAD_SECONDS", "MASK_GRACE_SECONDS", "SLOW_SECONDS"):
        monkeypatch.setattr(limits, wait, 60)
    built = [remote(pool, Regex(f"[a-z ]{{{50 + number}}}")) for number in range(grammars)]
    sampling = Sampling(logit_bias={ord("a"): 99})
    spec = SequenceSpec(prompt=(40, 41), max_tokens=40, guide=GrammarPending(), sampling=sampling)
    with closing(Engine(MlxForward(tiny.model("llama")), vocabulary)) as engine:
        step([change for row in range(12) for change in (Open(row, spec), Attach(row, built[row % grammars]))])
        tokens, writes = step(), Counter()
        for name in ("send", "sendall", "sendmsg"):
            monkeypatch.setattr(Socket, name, counting(getattr(Socket, name)))
        assert [step() - tokens for _ in range(5)] == [12, 24, 36, 48, 60]
        assert list(writes.values()) == [5] * grammars
    assert threads_started == ["maskloop-connect"] * grammars


@pytest.mark.parametrize("room", [limits.SHARED_REPLY_BYTES, 600])
def test_batched_replies_are_those_of_local_matchers(pool, compile_, vocabulary, masks, open_, monkeypatch, room):
    """The rows ask and take at random times, so replies lie unread while later ones are written."""
    monkeypatch.setattr(limits, "SHARED_REPLY_BYTES", room)
    rng, far, near = random.Random(1), remote(pool, PEOPLE), compile_(PEOPLE)
    rows, asked, seen = {open_(far.matcher()): near.matcher() for _ in range(6)}, {}, Counter()
    for _ in range(400):
        channel, local = rng.choice(list(rows.items()))
        if not channel.busy:
            text = b'[{"name": "cd", "age": 7}]' + b"".join(vocabulary.tokens[token] for token in local.tokens)
            query = ReviewRequest(Directions(closes=True, streamed=True), 400, len(local.tokens), False)
            asked[channel] = MaskRequest(
                plan=rng.choice([None, DraftPlan(text[rng.choice([0, 0, 3]) :], PRIORS, 0.1, 2)]),
                cuts=rng.choice([(), [0]]),
                review=rng.choice([None, query]),
                picked=rng.choice([(), (), (), list(b'"a')]),
            )
            channel.request(asked[channel])
            if rng.random() < 0.5:
                masks.send()
            continue
        got, expected = reply(masks, channel), reply_to(local, asked[channel])
        # A draft may stop early, for the CPU time that it has taken.
        common = min(len(got.positions), len(expected.positions))
        assert (got.positions[:common], got.review) == (expected.positions[:common], expected.review)
        assert got.guesses[: common - 1] == expected.guesses[: common - 1]
        first = got.positions[0]
        seen.update(draft=common > 1, review=got.review is not None, pools=first.pools is not None)
        back = min(rng.choice([0, 0, 0, 0, 2]), len(local.tokens))
        token = rng.choice([token for token in range(tiny.EOS) if first.allows(token)])
        for matcher in (channel.matcher, local):
            matcher.accept(token)
            matcher.rollback(back)
    assert min(seen.values()) > 10


def test_masks_of_a_large_vocabulary_come_through_shared_memory_and_not_the_socket(masks, open_):
    wide = Vocabulary([b"%d" % number for number in range(150_000)], frozenset())
    with closing(Pool()) as pool:
        pool.start(wide)
        grammar = remote(pool, Regex("7+"))
        channels = [open_(grammar.matcher()) for _ in range(16)]
        for _ in range(12):  # In all, this is more than the shared memory holds, so it must be reused.
            for channel in channels:
                channel.request(MaskRequest(picked=[7] * 7))
            connection = channels[0].work.ticket.connection
            read = []
            connection.socket.recv = lambda size, end=connection.socket, read=read: (
                read.append(data := Socket.recv(end, size)) or data
            )
            replies = [reply(masks, channel) for channel in channels]
            assert {(len(each.positions), each.positions[-1].allows(77_777)) for each in replies} == {(8, True)}
            assert 0 < sum(map(len, read)) < limits.KIB


async def test_a_runaway_holds_up_no_row_in_its_message_and_closing_it_stops_the_work(pool, masks, open_):
    grammar = remote(pool, AMBIGUOUS)
    before, guilty, after = open_(grammar.matcher()), open_(endless_mask(grammar)), open_(grammar.matcher())
    for channel in (before, guilty, after):
        channel.request(MASK)
    first = reply(masks, before)
    assert reply(masks, after) == first
    assert reply(masks, before, MASK) == first
    await until(lambda: guilty.slow)
    assert (guilty.take(), guilty.busy) == (None, True)
    worker = worker_of(guilty)
    guilty.close()
    await until(lambda: masks.send() or not is_alive(worker))
    assert reply(masks, before, MASK) == first


async def test_closing_a_workers_only_row_stops_its_work_with_no_further_step(pool, masks, open_):
    channel = open_(remote(pool, AMBIGUOUS).matcher())
    reply(masks, channel, MASK)
    for _ in range(5000):
        channel.matcher.accept(ord("a"))
    channel.request(MASK)
    masks.send()
    worker = worker_of(channel)
    channel.close()
    await until(lambda: not is_alive(worker))


def test_a_row_that_is_closed_in_mid_request_leaves_its_worker_to_the_others(
    pool, masks, open_, monkeypatch, threads_started
):
    monkeypatch.setattr(limits, "RUNAWAY_SECONDS", 60)
    grammar = remote(pool, Regex("abc"))
    staying, leaving = open_(grammar.matcher()), open_(grammar.matcher())
    reply(masks, staying, MASK)
    for send in (masks.send, lambda: None):
        leaving.request(MASK)
        send()
        leaving.close()
        leaving.matcher = grammar.matcher()
        leaving.matcher.accept(ord("a"))
        assert reply(masks, leaving, MASK).positions[0].allows(ord("b"))
        assert reply(masks, staying, MASK).positions[0].allows(ord("a"))
        leaving.matcher.rollback(1)
    assert threads_started == ["maskloop-connect"]


@pytest.mark.parametrize("neighbours", [0, 1])
def test_a_mask_past_its_deadline_fails_only_its_own_row(pool, masks, open_, monkeypatch, neighbours):
    grammar = remote(pool, AMBIGUOUS)
    guilty, others = open_(endless_mask(grammar)), [open_(grammar.matcher()) for _ in range(neighbours)]
    expected = [reply(masks, other, MASK) for other in others]
    with monkeypatch.context() as patch:
        patch.setattr(limits, "MASK_SECONDS", 0.05)
        with pytest.raises(ConstraintError, match=r"5000 tokens took over 0\.05 s"):
            reply(masks, guilty, MASK)
    with pytest.raises(ConstraintError, match=r"took over 0\.05 s"):
        reply(masks, open_(endless_mask(grammar)), MASK)
    assert [reply(masks, other, MASK) for other in others] == expected


def test_a_stopped_worker_blocks_no_call_and_its_constraint_is_not_blamed(pool, masks, open_, monkeypatch):
    channel = open_(remote(pool, DIGITS).matcher())
    reply(masks, channel, MASK)
    channel.request(MaskRequest(DraftPlan(bytes(4 * limits.WORKER_SOCKET_BYTES), PRIORS, 0, 8)))
    worker_of(channel).suspend()
    masks.send()
    masks.wait([channel], 0)
    assert channel.take() is None
    monkeypatch.setattr(limits, "CLOCK_FACTOR", 0.001)
    monkeypatch.setattr(limits, "LEAST_CLOCK_SECONDS", 0.1)
    with pytest.raises(UnavailableError, match="the machine is too busy"):
        reply(masks, channel)


def test_a_reply_that_lay_unread_is_not_slow(pool, masks, open_, monkeypatch):
    channel = open_(remote(pool, DIGITS).matcher())
    channel.request(MASK)
    masks.send()
    select.select([channel.work.ticket.connection.socket], [], [])
    monkeypatch.setattr(limits, "SLOW_SECONDS", 600)
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 3600)
    assert not channel.slow
    assert channel.take().positions
    assert 0 < channel.last_seconds < 600


def test_rows_whose_worker_is_killed_run_again_and_are_then_batched_again(pool, masks, open_, threads_started):
    grammar, heard = remote(pool, Regex("a{9}b")), []
    channels = [open_(grammar.matcher(), b"a" * count) for count in (8, 9)]
    expected = [reply(masks, channel, MASK) for channel in channels]
    for channel in channels:
        channel.request(MASK)
    (worker := worker_of(channels[0])).kill()
    worker.wait()
    before = signal.signal(signal.SIGPIPE, lambda *_: heard.append(True))
    try:
        assert ([reply(masks, channel) for channel in channels], heard) == (expected, [])
    finally:
        signal.signal(signal.SIGPIPE, before)
    threads_started.clear()
    assert [reply(masks, channel, MASK) for channel in channels] == expected
    assert threads_started == ["maskloop-connect"] * 2


FAULTY = """
import os, sys

def inject(event, arguments):
    if event == "os.fork":
        from maskloop.grammar.match.matcher import LocalMatcher

        def mask(matcher, own=LocalMatcher.mask):
            text = bytes(matcher.tokens)
            while text == b"spin":
                pass
            return os.abort() if text == b"crash" else 1 / 0 if text == b"raise" else own(matcher)

        LocalMatcher.mask = mask

sys.addaudithook(inject)
"""


@pytest.fixture(scope="module")
def faulty(vocabulary, tmp_path_factory):
    """A pool in whose workers the mask after "spin", "crash" or "raise" does that."""
    (folder := tmp_path_factory.mktemp("faulty")).joinpath("sitecustomize.py").write_text(FAULTY)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder))
        pool = Pool()
    with closing(pool):
        pool.start(vocabulary)
        yield pool


@pytest.mark.parametrize("fault", [b"spin", b"crash", b"raise"])
def test_a_fault_in_a_draft_costs_only_the_draft_and_one_in_a_mask_only_its_row(
    faulty, compile_, masks, open_, monkeypatch, fault
):
    monkeypatch.setattr(limits, "DRAFT_DEADLINE_SECONDS", 0.05)
    monkeypatch.setattr(limits, "MASK_SECONDS", 0.3)
    output = Regex(f"({fault.decode()}|other)!")
    grammar, local = remote(faulty, output), compile_(output).matcher()
    innocent, channel = open_(grammar.matcher()), open_(grammar.matcher(), fault[:-1])
    first = reply_to(local, MASK)
    assert all(map(local.accept, fault[:-1]))
    innocent.request(MASK)
    assert reply(masks, channel, DRAFT).positions == [local.position()]
    assert reply(masks, innocent) == first
    assert grammar.no_drafts_until > time.monotonic()
    channel.matcher.accept(fault[-1])
    innocent.request(MASK)
    with pytest.raises(ConstraintError, match={b"spin": "took over", b"crash": "crashed", b"raise": "Zero"}[fault]):
        reply(masks, channel, MASK)
    assert reply(masks, innocent) == first


def test_an_inquiry_sees_the_steering_of_a_batched_review(pool, masks, open_):
    channel = open_(remote(pool, Regex("[a-z]+")).matcher(), b"a")
    directions = Directions(start=1, closing=True, ending=(ord("q"),))
    for request in (MASK, MaskRequest(review=ReviewRequest(directions, 9, 0, False))):
        (position,) = reply(masks, channel, request).positions
        channel.ask(lambda position_at: position_at(1, ()), list(b"a"), 0)
        assert reply(masks, channel).reply == position
        assert position.allows(ord("z")) == (request is MASK)


def test_thinking_needs_no_thread_and_no_worker_and_its_answer_is_batched(
    pool, vocabulary, masks, open_, threads_started
):
    inner = remote(pool, DIGITS).matcher()
    channel = open_(ThinkingMatcher(Thought((), (tiny.TURN,)), inner, vocabulary, frozenset()), b"hm")
    channel.request(DRAFT)
    assert (channel.take().positions[0].allows(ord("x")), threads_started) == (True, [])
    channel.matcher.accept(tiny.TURN)
    position = reply(masks, channel, MASK).positions[0]
    assert (position.allows(ord("x")), position.allows(ord("1"))) == (False, True)
    assert threads_started == ["maskloop-connect"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_that_closes_its_copies_leaves_the_programs_rows_alone(pool, masks, open_, threads_started):
    channel = open_(remote(pool, DIGITS).matcher())
    first = reply(masks, channel, MASK)
    if not (child := os.fork()):
        try:
            channel.close()
            masks.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert (reply(masks, channel, MASK), threads_started) == (first, ["maskloop-connect"])


async def test_many_schemas_at_once_fit_a_macs_first_limit_on_files_and_leave_nothing_behind(
    vocabulary, masks, tmp_path, monkeypatch
):
    def held():
        """By each process, the sockets and shared memory that connections add."""
        processes = [psutil.Process(), family.supervisor, *family.workers]
        maps = [Path(f"/proc/{each.pid}/maps").read_text() for each in processes if psutil.LINUX]
        return processes[0].num_fds(), processes[1].num_fds() - len(processes[2:]), "maskloop-masks" in "".join(maps)

    (tmp_path / "sitecustomize.py").write_text(
        "from resource import *; setrlimit(RLIMIT_NOFILE, (256, getrlimit(RLIMIT_NOFILE)[1]))"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    family = Family()
    with closing(Pool()) as pool:
        pool.start(vocabulary)
        before = held()
        grammars = [remote(pool, Regex(f"a{number}")) for number in range(70)]
        channels = [masks.open(grammar.matcher()) for grammar in grammars]
        for channel in channels:
            channel.request(MASK)
        assert all(reply(masks, channel).positions for channel in channels)
        assert len(family.workers) == 70
        for channel in channels:
            channel.close()
        await until(lambda: len(family.workers) <= limits.IDLE_WORKERS)
        await until(lambda: held() == before)
