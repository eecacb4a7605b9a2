"""The real actors, engine and compiler on one thread, behind gates that a test opens."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import anyio
import pytest
from mlx_lm.utils import load_tokenizer

from maskloop import Runtime, limits
from maskloop.actors.batch import RunnableModel
from maskloop.engine.backends.mlx.forward import MlxForward
from maskloop.engine.loop import Engine
from maskloop.engine.model.tokenizer import Tokenizer
from maskloop.engine.protocol import Progress
from maskloop.grammar.compile.compiler import Compiler
from maskloop.runtime.host import Host
from maskloop.runtime.intake.request import Intake
from maskloop.sizing.cost import Budget, Cost
from tests.support import tiny

settled = anyio.wait_all_tasks_blocked


def in_tokens(count):
    return Budget(count, Cost.in_tokens())


def host_for(engine, compiler, token_budget, prefill_tokens=16):
    model = RunnableModel(engine, in_tokens(token_budget), prefill_tokens, limits.SIMULATED_ROWS)
    return Host.alone(model, compiler, context=200)


class Gate:
    def __init__(self):
        self.open = asyncio.Event()
        self.open.set()
        self.log = []


class GatedEngine(Gate):
    async def step(self, changes, feeds, run=None):
        await asyncio.sleep(0)
        await self.open.wait()
        self.log.append({feed.row: feed.tokens for feed in feeds})
        reports = self.inner.step(changes, feeds)
        # Budgets here count tokens, so real bytes would only mislead.
        return [self.in_tokens(report) if isinstance(report, Progress) else report for report in reports]

    def in_tokens(self, report):
        return replace(report, cache_bytes=self.inner.rows[report.row].cache.length, work_bytes=0)

    def fed(self, row=None):
        return sum(tokens for step in self.log for id_, tokens in step.items() if row in (None, id_))


class LocalGrammar:
    nbytes = 1

    def __init__(self, inner):
        self.matcher, self.spec, self.repairable, self._inner = inner.matcher, inner.spec, inner.repairable, inner

    async def check(self, text, source):
        return self._inner.check(text, source)

    async def spans(self, text, source):
        return self._inner.spans(text, source)

    async def check_prefill(self, prefill, source):
        self._inner.check_prefill(prefill, source)

    async def shortest(self, room, source, prefill):
        return self._inner.shortest(room, source, prefill)


class GatedCompiler(Gate):
    def start(self, spec):
        return SimpleNamespace(run=partial(self.compile, spec), close=lambda: None)

    async def compile(self, spec):
        self.log.append(spec.text)
        await self.open.wait()
        return LocalGrammar(self.inner.compile(spec))


@pytest.fixture(scope="module")
def intake(folder):
    return Intake(Tokenizer(load_tokenizer(folder), tiny.WIDTH), 200)


@pytest.fixture
def rig(intake, vocabulary):
    @asynccontextmanager
    async def rig(architecture="llama", token_budget=10_000):
        engine, compiler = GatedEngine(), GatedCompiler()
        engine.inner = Engine(MlxForward(tiny.model(architecture)), vocabulary)
        compiler.inner = Compiler(vocabulary)
        host = host_for(engine, compiler, token_budget)

        async def prepare(*request):
            return intake.prepare(*request)

        async with host.running():
            yield Runtime(host, intake, prepare), engine, compiler
            await settled()
            stats = host.stats()
            assert (stats.requests, stats.rows, stats.compiles, stats.waiting, engine.inner.rows) == (0, 0, 0, 0, {})

    return rig


def start(runtime, prompt="hello", **options):
    return asyncio.create_task(runtime.generate(prompt, **{"raw": True, "max_tokens": 4} | options))
