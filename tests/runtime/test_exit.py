"""However a runtime ends, its program exits cleanly. MLX aborts one whose threads hold its state at that point."""

import subprocess
import sys

import pytest

from tests.support.processes import WITHOUT_TORCH

# The plain path compiles functions, which MLX keeps for each thread. Each thread lingers until the interpreter ends it,
# and `Slow` gives it the time to.
PRELUDE = """
import asyncio, sys, threading, time, maskloop, mlx.core as mx
from maskloop.engine.model import files, loading
from maskloop.process.threads import SerialThread

def linger():
    while True:
        time.sleep(0.001)

class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)

def open_until_cancelled(hinder):
    async def main():
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        hinder(lambda: loop.call_soon_threadsafe(task.cancel))
        async with maskloop.Runtime.open(folder):
            pass

    try:
        asyncio.run(main())
    except asyncio.CancelledError:
        print("ok")

loading.device.on_gpu = lambda: True
SerialThread.close = lambda thread: thread.submit(linger)
sys.slow = Slow()
folder = sys.argv[1]
"""

ENDINGS = {
    "closed": """
with maskloop.load(folder) as llm:
    print(llm.generate("go", output=maskloop.Regex("ok")).value)
""",
    "never closed, with a stuck mask": """
llm = maskloop.load(folder)
print(llm.generate("go", output=maskloop.Regex("ok")).value)
stuck = threading.Event()
batching = sys.modules["maskloop.grammar.workers.batching"]
batching.BatchConnection._write = lambda _: stuck.set()
with llm.stream("go", output=maskloop.Regex("ok")):
    stuck.wait()
""",
    "failed after the first pass": """
loading.Tokenizer = None
try:
    maskloop.load(folder)
except maskloop.ModelError:
    print("ok")
""",
    "cancelled while the weights load": """
@open_until_cancelled
def hinder(cancel):
    def place_until_exit(*given, place=loading._prepare):
        cancel()
        while threading.main_thread().is_alive():
            mx.eval(mx.ones(9) + 1)
        for _ in range(3000):
            mx.eval(mx.ones(9) + 1)
        return place(*given)

    loading._prepare = place_until_exit
""",
    "cancelled in a download that never ends": """
@open_until_cancelled
def hinder(cancel):
    files.locate = lambda *_: cancel() and threading.Event().wait()
""",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_program_exits_cleanly(folder, ending):
    command = [sys.executable, "-c", WITHOUT_TORCH + PRELUDE + ENDINGS[ending], folder]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "ok\n", "")
