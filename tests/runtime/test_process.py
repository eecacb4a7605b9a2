"""What loading and closing leave in the process: threads, files, children, memory and limits."""

import asyncio
import gc
import json
import os
import subprocess
import sys
import threading
import time

import mlx.core as mx
import psutil
import pytest

import maskloop
from maskloop import ContextError, MaskloopError, Regex, Runtime
from maskloop.engine.model import loading
from tests.support import tiny
from tests.support.processes import WITHOUT_TORCH


@pytest.fixture
def held():
    """What the process holds. The collector is off, so that only what maskloop frees is freed."""
    process = psutil.Process()

    def count():
        for thread in threading.enumerate():
            if thread.name.startswith("maskloop-") and thread not in earlier:
                thread.join()
        return process.num_threads(), process.num_fds(), len(process.children()), mx.get_active_memory()

    gc.collect()
    gc.disable()
    earlier = threading.enumerate()
    yield count
    gc.enable()


def no_more(held, before):
    """The system counts a thread for a moment after Python has joined it, and there is no event for that."""
    for _ in range(500):
        if all(count <= most for count, most in zip(held(), before, strict=True)):
            return True
        time.sleep(0.01)
    return False


def use(folder):
    with maskloop.load(folder) as llm:
        assert llm.generate("go", output=Regex("ok")).value == "ok"


def test_opening_and_closing_again_leaves_nothing(folder, held):
    use(folder)  # MLX starts some threads once.
    before = held()
    for _ in range(2):
        use(folder)
    assert no_more(held, before)


@pytest.mark.parametrize("fault", ["tokenizer", "weights", "context", "memory"])
def test_a_failed_open_leaves_nothing_even_while_its_error_is_kept(folder, tmp_path, path, shared_workers, held, fault):
    broken = tiny.save(tmp_path)
    if fault == "tokenizer":
        (broken / "tokenizer.json").write_text("{")
    if fault == "weights":
        os.truncate(weights := broken / "model.safetensors", weights.stat().st_size // 2)
    options = {"context": {"context": 10**6}, "memory": {"memory": "800kB"}}.get(fault, {})
    use(folder)
    before, errors = held(), []
    for _ in range(2):
        with pytest.raises(ContextError if fault == "context" else MaskloopError) as caught:
            maskloop.load(broken, **options)
        errors.append(caught.value)
    assert no_more(held, before)
    use(folder)


async def test_a_cancelled_open_leaves_nothing(folder, path, shared_workers, held, monkeypatch):
    async with Runtime.open(folder):
        pass
    before, loop, go_on = held(), asyncio.get_running_loop(), threading.Event()

    def cancel_and_prepare(*given, prepare=loading._prepare):
        loop.call_soon_threadsafe(opening.cancel)
        go_on.wait()
        return prepare(*given)

    monkeypatch.setattr(loading, "_prepare", cancel_and_prepare)
    await asyncio.wait([opening := asyncio.create_task(Runtime.open(folder).__aenter__())])
    go_on.set()
    assert opening.cancelled()
    assert no_more(held, before)


LIMITED = """
import json, os, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, json.loads(sys.argv[2]))
import maskloop
{}
print(json.dumps([*resource.getrlimit(resource.RLIMIT_NOFILE), os.environ["MLX_ENABLE_TF32"]]))
"""
LOAD = "assert maskloop.load(sys.argv[1]).generate('go', output=maskloop.Regex('ok')).value == 'ok'"
CHECK = "assert maskloop.check(maskloop.Regex('ok'), sys.argv[1]).allows('ok')"


@pytest.mark.parametrize(
    ("use", "before", "after"),
    [(LOAD, [1024, 1024], [1024, 1024]), (CHECK, [3000, 4000], [3000, 4000]), (CHECK, [256, 4000], [2048, 4000])],
    ids=["low", "high", "raisable"],
)
def test_loading_never_lowers_the_limit_on_files_and_asks_for_full_precision(folder, use, before, after):
    command = [sys.executable, "-c", WITHOUT_TORCH + LIMITED.format(use), folder, json.dumps(before)]
    environment = {name: value for name, value in os.environ.items() if name != "MLX_ENABLE_TF32"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.stderr == ""
    assert json.loads(done.stdout) == [*after, "0"]
