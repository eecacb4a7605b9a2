"""Fixtures that all tests share.

`scripts/test` runs the tests, and passes its arguments to pytest. `.ci/run` installs afresh and runs the linters too.
Most tests use real xgrammar, and tiny mlx-lm models that tests/support/tiny.py builds. A few download a trained
SmolLM2, and the run's summary says which.
"""

import gc
import signal
import sys

import tests.support.libraries  # noqa: F401

# isort: split
import mlx.core as mx
import numpy as np
import pytest
from hypothesis import settings

import maskloop
from maskloop.cli import main
from maskloop.engine.backends.cpu.kernel import Kernel
from maskloop.grammar.compile.compiler import Compiler
from maskloop.grammar.protocol import Vocabulary
from maskloop.grammar.spec.constraint import resolve
from maskloop.grammar.workers.pool import Pool
from maskloop.runtime import open as wiring
from maskloop.sizing import device
from tests.support import daemons, speaker, tiny
from tests.support.batches import (
    batch,  # noqa: F401
    echo,  # noqa: F401
    fill,  # noqa: F401
    out,  # noqa: F401
)
from tests.support.gated import (
    intake,  # noqa: F401
    rig,  # noqa: F401
)
from tests.support.workers import (
    family,  # noqa: F401
    pool,  # noqa: F401
    worker_limits,  # noqa: F401
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

HAS_KERNEL = device.on_linux_cpu()
needs_kernel = pytest.mark.skipif(not HAS_KERNEL, reason="the kernel is the default only on a Linux CPU")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="the kernel is built only on Linux")
PATHS = [pytest.param("cpu", marks=needs_linux), "mlx"]

if HAS_KERNEL:
    mx.disable_compile()  # On a CPU, MLX would run the C++ compiler for a second for each fused function.


@pytest.fixture(scope="module", autouse=True)
def frozen_libraries():
    """Closing a runtime collects garbage, which would walk every object of torch and transformers each time. Tests
    import more of them as they go, and fill caches."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    """Runs a test on each backend, by making it the one that is chosen when none is named."""
    monkeypatch.setattr(device, "default_backend", lambda: request.param)
    return request.param


@pytest.fixture(scope="module", params=list(Kernel().sets) if device.has_kernel() else [])
def kernel(request):
    """The kernel, on each of this CPU's instruction sets in turn."""
    return Kernel(instructions=request.param)


@pytest.fixture(scope="session", params=[np.asarray, mx.array], ids=["numpy", "MLX"])
def as_array(request):
    """Makes the logits that one of the backends would give the sampler."""
    return request.param


@pytest.fixture(scope="session")
def vocabulary():
    tokens = [bytes([byte]) for byte in range(256)] + [word.encode() for word in tiny.WORDS]
    tokens += [b""] * (tiny.WIDTH - len(tokens))
    return Vocabulary(tokens, frozenset({tiny.EOS, tiny.END}), range(tiny.TURN + 1, tiny.WIDTH))


@pytest.fixture(scope="session")
def compile_(vocabulary):
    compiler = Compiler(vocabulary)
    return lambda output: compiler.compile(resolve(output).spec)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny Llama with random weights."""
    return tiny.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """One with a larger cache, and a long window."""
    shape = {"num_hidden_layers": 8, "max_position_embeddings": 16_384, "head_dim": 32}
    return tiny.save(tmp_path_factory.mktemp("deep"), tiny.model("llama", **shape), tiny.config("llama", **shape))


@pytest.fixture(scope="module")
async def runtime(folder):
    async with maskloop.Runtime.open(folder) as opened:
        yield opened


@pytest.fixture(scope="module")
def pools():
    """By vocabulary."""
    started = {}
    yield started
    for each in started.values():
        each.close()


@pytest.fixture
def shared_workers(pools, monkeypatch):
    """Runtimes that the test opens borrow real workers from its module, which saves most of a second each.

    Not for a test of the workers' own start, end or faults.
    """

    class Borrowed:
        def start(self, *vocabularies):
            key = tuple((tuple(each.tokens), each.stop_ids, tuple(each.padding_ids)) for each in vocabularies)
            if key not in pools:
                pools[key] = Pool()
                pools[key].start(*vocabularies)
            self._pool = pools[key]

        def close(self):
            pass

        def __getattr__(self, name):
            return getattr(self._pool, name)

    monkeypatch.setattr(wiring, "Pool", Borrowed)


@pytest.fixture
def scripted(tmp_path, path, shared_workers):
    """Opens a runtime on `tiny.save_scripted`."""
    return lambda *script, **options: maskloop.Runtime.open(tiny.save_scripted(tmp_path, script, **options))


@pytest.fixture
def run(folder, capsys, tmp_path, monkeypatch, shared_workers):
    """Runs the command. Gives its status, its output and its errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments, command=("run", "--model", str(folder))):
        try:
            status = main([*command, *arguments])
        except SystemExit as exit_:
            status = exit_.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """See `daemons.save_model`."""
    return daemons.save_model(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="module")
async def qwen(talker):
    async with maskloop.Runtime.open(talker) as opened:
        yield opened


@pytest.fixture(scope="session")
def daemon(talker):
    with daemons.running(talker, "--alias", "tiny,other:7b", "--max-body", "1MiB") as running:
        yield running


@pytest.fixture
def saying(intake, vocabulary):  # noqa: F811
    """See `speaker.speaking`."""
    return lambda texts: speaker.speaking(texts, intake, vocabulary)
