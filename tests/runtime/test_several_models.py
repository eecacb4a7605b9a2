"""Real models side by side in one process, as the daemon opens them."""

import asyncio
import json
import threading
from contextlib import asynccontextmanager

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

from maskloop import Regex, Runtime
from maskloop.engine.backends.mlx.measure import using_mlx, work_of
from maskloop.grammar.workers.pool import Pool
from maskloop.runtime.loader import ModelChoice
from maskloop.runtime.open import start
from maskloop.sizing import device
from tests.sizing.test_headroom import ENDLESS, MIB, machine  # noqa: F401
from tests.support import tiny
from tests.support.workers import until

pytestmark = pytest.mark.usefixtures("shared_workers")


@asynccontextmanager
async def opened(*folders):
    async with start(list(map(ModelChoice, folders)), None, None) as parts:
        yield [Runtime(*each) for each in parts]


@pytest.fixture
def shared_machine(machine, monkeypatch):  # noqa: F811
    monkeypatch.setattr("maskloop.runtime.open.model_memory", device.model_memory)
    monkeypatch.setattr(Pool, "worker_bytes", lambda _: 0)  # The stand-in for the machine knows nothing of workers.
    return machine


async def test_two_models_that_run_at_once_answer_as_each_does_alone(folder, tmp_path, path):
    def answers(runtime):
        shapes = [None, Regex("(ab|cd| yes){20}")]
        return asyncio.gather(*(runtime.generate("go on", output=each, max_tokens=30, raw=True) for each in shapes))

    folders, alone = [folder, tiny.save(tmp_path, tiny.model("gemma3_text"), tiny.config("gemma3_text"))], []
    for each in folders:
        async with Runtime.open(each) as runtime:
            alone.append([result.text for result in await answers(runtime)])
    async with opened(*folders) as runtimes:
        await asyncio.gather(*(runtime._host.load() for runtime in runtimes))
        together = await asyncio.gather(*map(answers, runtimes))
        assert [[result.text for result in results] for results in together] == alone


async def test_an_idle_model_makes_way_for_a_request_that_other_programs_have_starved(
    deep, folder, shared_machine, caplog
):
    async with opened(deep, folder) as (busy, idle):
        await asyncio.gather(busy._host.load(), idle._host.load())
        shared_machine.leave(4 * MIB)
        await until(lambda: busy.stats().budget_bytes + idle.stats().budget_bytes < 10 * MIB)
        large = asyncio.ensure_future(busy.generate("x" * 4000, max_tokens=1, **ENDLESS))
        await until(lambda: not idle._host.is_loaded)
        assert (large.done(), "other programs have taken" in caplog.text) == (False, True)
        shared_machine.free = shared_machine.total
        assert (await large).usage.completion_tokens == 1


async def test_a_request_that_other_programs_have_starved_does_not_hold_up_another_model(
    deep, folder, shared_machine, caplog
):
    async with opened(deep, folder) as (starved, other):
        await asyncio.gather(starved._host.load(), other._host.load())
        async with other.stream("go", max_tokens=200, **ENDLESS):
            await until(lambda: "paused" in next(iter(other._host.requests.values())).phases)
            shared_machine.leave(4 * MIB)
            await until(lambda: starved.stats().budget_bytes + other.stats().budget_bytes < 10 * MIB)
            large = asyncio.ensure_future(starved.generate("x" * 8000, max_tokens=1, **ENDLESS))
            await until(lambda: "other programs have taken" in caplog.text)
            assert (starved.stats().waiting, starved.stats().steps) == (1, 0)
            assert (await other.generate("small", max_tokens=3, **ENDLESS)).usage.completion_tokens == 3
        assert not large.done()
        large.cancel()


async def test_small_models_stay_side_by_side_when_other_programs_take_some_memory(deep, folder, shared_machine):
    async with opened(deep, folder) as (first, second):
        await first.generate("go", max_tokens=1)
        shared_machine.leave(100 * MIB)
        await until(lambda: first.stats().budget_bytes < 120 * MIB)
        await second.generate("go", max_tokens=1)
        assert first._host.is_loaded


async def test_a_model_may_be_given_twice_with_and_without_an_adapter(folder, tmp_path):
    network, lora = tiny.model("llama"), {"rank": 2, "scale": 20.0, "dropout": 0.0}
    network.freeze()
    linear_to_lora_layers(network, 1, lora)
    weights = {name: mx.ones(each.shape) / 20 for name, each in tree_flatten(network.trainable_parameters())}
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), weights)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"num_layers": 1, "lora_parameters": lora}))
    expected = [tiny.solo_logits(network, list(b"ab"))[-1]]
    expected.append(tiny.solo_logits(network.load_weights(list(weights.items()), strict=False), list(b"ab"))[-1])
    async with start([ModelChoice(folder), ModelChoice(folder, adapter=tmp_path)], None, None) as parts:
        for each, logits in zip(parts, expected, strict=True):
            (first,) = (await Runtime(*each).generate("ab", raw=True, max_tokens=1, logprobs=0)).logprobs
            known = logits[: tiny.TURN + 1]
            assert first.logprob == pytest.approx(known.max() - np.logaddexp.reduce(known), abs=1e-3)


def test_another_models_memory_never_passes_for_a_steps_work_space():
    def allocate():
        mx.eval(mx.zeros(MIB) + 1)

    def load():
        with using_mlx():
            pass

    def beside_a_load():
        (thread := threading.Thread(target=load)).start()
        thread.join()
        allocate()

    measured = []
    for step in (allocate, beside_a_load):
        mx.reset_peak_memory()
        measured.append(work_of(step))
    assert (measured[0] >= 4 * MIB, measured[1]) == (True, 0)
