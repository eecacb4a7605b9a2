"""The choice of a backend, and what follows from it. A GPU is played by stand-ins."""

from contextlib import ExitStack, closing

import mlx.core as mx
import pytest

from maskloop import ModelError, UnavailableError, limits
from maskloop.engine.backends.mlx import allocator
from maskloop.engine.backends.mlx.allocator import placement
from maskloop.engine.backends.protocol import Segment
from maskloop.engine.model import files, loading
from maskloop.errors import ArgumentError
from maskloop.process.threads import SerialThread
from maskloop.sizing import device
from maskloop.sizing.cost import Budget, Cost
from maskloop.sizing.plan import seats
from tests.conftest import needs_linux
from tests.engine.backends.test_contract import backend_for
from tests.support import tiny

GIB = 2**30


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """A model in 16 bits that the decoder doesn't serve."""
    network = tiny.model("gemma3_text")
    network.set_dtype(mx.bfloat16)
    return tiny.save(tmp_path_factory.mktemp("narrow"), network, tiny.config("gemma3_text"))


@pytest.fixture
def metal(monkeypatch):
    """Gives what was asked of the device, in order."""
    asked, limit = [], [5]

    def set_wired_limit(nbytes):
        asked.append(nbytes)
        limit.append(nbytes)
        return limit.pop(0)

    monkeypatch.setattr(device, "on_gpu", lambda: True)
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 20 * GIB})
    monkeypatch.setattr(mx, "set_wired_limit", set_wired_limit)
    return asked


@pytest.mark.parametrize(
    ("backend", "chosen", "memory", "dtype", "rows"),
    [
        (None, "mlx", "Metal", "bfloat16", limits.GPU_SEATS),
        pytest.param("cpu", "cpu", device.host_memory().kind, "int16", limits.LEAST_SEATS, marks=needs_linux),
    ],
)
@pytest.mark.parametrize("told", ["both", "only load"])
def test_beside_a_gpu_the_plan_follows_the_backend(
    narrow, metal, monkeypatch, backend, chosen, memory, dtype, rows, told
):
    monkeypatch.setattr(loading, "_cores", lambda: 2)
    source = files.find(narrow, backend=backend if told == "both" else None)
    loaded = loading.load(source, backend=backend)
    assert (loaded.backend, loaded.plan.memory.kind, loaded.plan.dtype, loaded.seats) == (chosen, memory, dtype, rows)
    assert loaded.source.plan.cache.bytes(999) == loaded.plan.cache.bytes(999)
    assert bool(metal) == (chosen == "mlx")
    loaded.engine.close()


@needs_linux
@pytest.mark.parametrize(("backend", "chosen"), [(None, "cpu"), ("cpu", "cpu"), ("mlx", "mlx")])
def test_on_a_linux_cpu_the_cache_is_the_decoders_or_float32(narrow, monkeypatch, backend, chosen):
    monkeypatch.setattr(device, "on_gpu", lambda: False)
    source = files.find(narrow, backend=backend)
    loaded = loading.load(source, backend=backend)
    assert (loaded.backend, loaded.plan.dtype) == (chosen, "int16" if chosen == "cpu" else "float32")
    assert source.plan.cache.bytes(999) == loaded.plan.cache.bytes(999)
    assert source.plan.weights.bytes == pytest.approx(loaded.plan.weights.bytes, rel=0.05)
    loaded.engine.close()


@needs_linux
def test_beside_a_gpu_the_kernels_passes_run_on_the_cpu_and_wait_for_no_other_model(monkeypatch):
    backend, evaluate, devices, chosen = backend_for(tiny.model("gemma2"), "cpu"), mx.eval, [], [mx.Device(mx.gpu)]
    monkeypatch.setattr(mx, "is_available", lambda _: True)
    monkeypatch.setattr(mx, "default_device", lambda: chosen[-1])
    monkeypatch.setattr(mx, "set_default_device", chosen.append)
    monkeypatch.setattr(mx, "eval", lambda *arrays: devices.append(chosen[-1].type) or evaluate(*arrays))
    with ExitStack() as load, closing(SerialThread("other")) as other:
        for begin_or_end in (lambda: None, lambda: load.enter_context(placement(on_host=True)), load.close):
            other.submit(begin_or_end).result()
            backend.forward([Segment(backend.new_cache(), [1, 2], 1)])
    assert (set(devices), chosen[-1].type) == ({mx.cpu}, mx.gpu)


def test_a_backend_that_is_unknown_or_not_built_is_refused_before_any_download(monkeypatch):
    monkeypatch.setattr(files, "_download", lambda *_: pytest.fail("it began to download"))
    monkeypatch.setattr(device, "has_kernel", lambda: False)
    with pytest.raises(ArgumentError, match=r"""backend must be "mlx" or "cpu".* not 'metal'"""):
        files.find("some/model", backend="metal")
    with pytest.raises(UnavailableError, match=r'"cpu" needs .*kernel.* use "mlx"'):
        files.find("some/model", backend="cpu")
    assert device.choose_backend(None) == "mlx"


def test_metals_wired_limit_is_raised_until_the_last_model_closes(folder, metal):
    first, second = (loading.load(files.find(folder)) for _ in range(2))
    first.engine.close()
    assert metal == [20 * GIB]
    second.engine.close()
    assert metal == [20 * GIB, 5]


def test_a_load_that_fails_restores_the_wired_limit(folder, metal, monkeypatch):
    monkeypatch.setattr(loading, "Tokenizer", None)
    with pytest.raises(ModelError):
        loading.load(files.find(folder))
    allocator.give_all_back()
    assert metal == [20 * GIB, 5]


@pytest.mark.parametrize(
    ("on_gpu", "batches", "cores", "rows_that_fit", "expected"),
    [
        (True, True, 8, 1000, 64),
        (True, True, 8, 40, 40),
        (True, True, 8, 3, 16),
        (True, False, 8, 1000, 16),
        (False, True, 2, 1000, 16),
        (False, False, 64, 1000, 32),
    ],
)
def test_seats_follow_the_device_and_the_budget(on_gpu, batches, cores, rows_that_fit, expected):
    budget = Budget(rows_that_fit * limits.SEAT_TOKENS, Cost.in_tokens())
    assert seats(budget, on_gpu=on_gpu, batches=batches, cores=cores) == expected
