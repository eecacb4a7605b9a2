"""Real worker processes for tests to watch, and constraints that keep them busy."""

import asyncio
import sys
from contextlib import closing, suppress

import psutil
import pytest

from maskloop import (
    Gbnf,
    Regex,
)
from maskloop.grammar.spec.constraint import resolve
from maskloop.grammar.workers.client import WorkerClient
from maskloop.grammar.workers.messages import Build
from maskloop.grammar.workers.pool import Pool
from maskloop.grammar.workers.remote import RemoteGrammar

DIGITS = Regex(r"\d{300}")
AMBIGUOUS = Gbnf("root ::= x\nx ::= x x x | x x | [a-z]")
"""Each token costs more than the last: thousands take hours."""


def chain(length):
    links = {f"n{i}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/n{i + 1}"}}} for i in range(length)}
    return {"$ref": "#/$defs/n0", "$defs": links | {f"n{length}": {"type": "null"}}}


def doubling(levels):
    """Validating against it takes 2 ** levels steps."""
    rules = {f"a{i}": {"allOf": [{"$ref": f"#/$defs/a{i + 1}"}] * 2} for i in range(levels)}
    return {"$ref": "#/$defs/a0", "$defs": rules | {f"a{levels}": {}}}


async def until(condition):
    """Another process's state has no event to wait for."""
    while not (found := condition()):  # noqa: ASYNC110
        await asyncio.sleep(0.005)
    return found


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Family:
    """The processes that have been started since it was made."""

    def __init__(self):
        self._before = set(psutil.Process().children())
        self._supervisor = None

    def settle(self):
        """From now on, other runtimes may start."""
        self._supervisor = self.supervisor
        return self

    @property
    def supervisor(self):
        (child,) = [self._supervisor] if self._supervisor else set(psutil.Process().children()) - self._before
        return child

    @property
    def workers(self):
        return [worker for worker in self.supervisor.children() if is_alive(worker)]

    def busy(self):
        with suppress(psutil.NoSuchProcess):
            return [worker for worker in self.workers if sum(worker.cpu_times()[:2]) > 0.3]
        return []


@pytest.fixture
def family():
    return Family()


@pytest.fixture
def worker_limits(tmp_path, monkeypatch):
    """Sets limits in the processes that start afterwards."""

    def set_limits(**values):
        (tmp_path / "sitecustomize.py").write_text(f"from maskloop import limits; vars(limits).update({values})")
        monkeypatch.setenv("PYTHONPATH", ":".join([str(tmp_path), *sys.path]))

    return set_limits


@pytest.fixture(scope="module")
def pool(vocabulary):
    family = Family()
    with closing(Pool()) as started:
        started.start(vocabulary)
        started.family = family.settle()
        yield started


def remote(pool, output):
    spec = resolve(output).spec
    with closing(WorkerClient(pool, spec)) as client:
        return RemoteGrammar(pool, client.call(Build(spec), 60))


def reply(masks, channel, request=None):
    """Waits for the channel's reply, after making the request if one is given."""
    if request:
        channel.request(request)
    masks.send()
    masks.wait([channel], 200)
    return channel.take()


def endless_mask(grammar):
    matcher = grammar.matcher()
    for _ in range(5000):
        matcher.accept(ord("a"))
    return matcher
