"""The budget follows what is free. The device's memory is a stand-in, and the workers are real."""

import asyncio
import math

import pytest

from maskloop import Runtime, limits
from maskloop.engine.model import files
from maskloop.sizing import device
from maskloop.sizing.device import Headroom, Memory
from tests.support import tiny
from tests.support.workers import chain, until

MIB = 2**20
ENDLESS = {"raw": True, "logit_bias": {tiny.EOS: -math.inf, tiny.END: -math.inf}}


class Machine:
    total = free = 320 * MIB
    kind = "system"

    def leave(self, nbytes):
        """Another program takes all but so much, beside the reserve."""
        self.free = int(self.total * limits.RESERVE_SHARE) + nbytes


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(device, "model_memory", lambda *_: Memory(machine.total, machine.kind, machine.free))
    monkeypatch.setattr(limits, "MEMORY_POLL_SECONDS", 0.01)
    return machine


@pytest.mark.parametrize("memory", [None, "200MiB"])
async def test_work_that_no_longer_fits_waits_while_smaller_work_passes(deep, machine, shared_workers, caplog, memory):
    async with Runtime.open(deep, memory=memory) as runtime:
        whole = runtime.stats().budget_bytes
        machine.leave(6 * MIB)
        large = asyncio.ensure_future(runtime.generate("x" * 8000, max_tokens=1, **ENDLESS))
        await until(lambda: "waits for memory that other programs have taken" in caplog.text)
        assert (await runtime.generate("small", max_tokens=3, **ENDLESS)).usage.completion_tokens == 3
        assert (large.done(), runtime.stats().waiting) == (False, 1)
        large.cancel()
        machine.free = machine.total
        await until(lambda: runtime.stats().budget_bytes == whole)


async def test_running_answers_give_way_to_other_programs_and_then_end_unchanged(deep, machine, shared_workers):
    options = {"max_tokens": 300, "temperature": 1, "seed": 1, **ENDLESS}
    async with Runtime.open(deep) as runtime:
        cache = files.find(deep).plan.cache
        requests = [asyncio.ensure_future(runtime.generate(text * 1500, **options)) for text in "ab"]
        await until(lambda: runtime.stats().cache_bytes >= 2 * cache.bytes(1500))
        machine.leave(-runtime.stats().cache_bytes + cache.bytes(750))
        await until(lambda: runtime.stats().evictions == 2)
        machine.leave(cache.bytes(1000))
        assert (await runtime.generate("small", max_tokens=3, **ENDLESS)).usage.completion_tokens == 3
        assert not any(request.done() for request in requests)
        machine.free = machine.total
        assert await asyncio.gather(*requests) == [await runtime.generate(text * 1500, **options) for text in "ab"]


async def test_what_the_workers_hold_comes_out_of_the_budget(folder, monkeypatch):
    monkeypatch.setattr(limits, "IDLE_WORKERS_BYTES", 0)
    monkeypatch.setattr(limits, "COMPILE_SECONDS", 200)
    async with Runtime.open(folder, memory="1GiB") as runtime:
        whole = runtime.stats().budget_bytes
        compiling = asyncio.ensure_future(runtime.generate("go", output=chain(10_000)))
        await until(lambda: runtime.stats().budget_bytes < whole - 20 * MIB)
        assert (await runtime.generate("go", max_tokens=1)).usage.completion_tokens == 1
        compiling.cancel()
        await until(lambda: runtime.stats().budget_bytes == whole)


@pytest.mark.parametrize("free", [0, 9, 100, 260, 320])
def test_the_runtimes_own_memory_never_counts_as_another_programs(machine, free):
    machine.free, workers = free * MIB, 0
    headroom = Headroom(250 * MIB, lambda: workers)
    for held in range(0, 251, 10):
        workers = held * MIB // 10
        machine.free = max((free - held) * MIB - workers - free * MIB // 10, 0)
        assert headroom.measure(held * MIB) == (0, 0, 0)


def test_the_budget_is_what_the_runtime_holds_and_what_is_free_beside_the_reserve(machine):
    headroom = Headroom(budget := 250 * MIB, lambda: 0)
    machine.leave(10 * MIB)
    assert budget - headroom.measure(held=30 * MIB).programs == 40 * MIB


def test_on_metal_other_programs_show_in_the_machines_memory(machine, monkeypatch):
    machine.kind, host = "Metal", Machine()
    monkeypatch.setattr(device, "host_memory", lambda: Memory(host.total, "system", host.free))
    headroom = Headroom(250 * MIB, lambda: 0)
    assert headroom.measure(0).programs == 0
    host.leave(0)
    assert headroom.measure(0).programs == 250 * MIB
