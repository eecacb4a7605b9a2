"""A connection in other threads and processes, and what it leaves behind."""

import gc
import pickle
import subprocess
import sys
import threading

import cloudpickle
import psutil
import pytest

import maskloop
from tests.support.daemons import PROSE


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "maskloop-client"]


def sockets(daemon):
    port = int(daemon.url.rpartition(":")[2])
    return [each for each in psutil.Process().net_connections() if each.raddr and each.raddr.port == port]


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_copies_share_one_thread_and_its_sockets_which_end_with_the_last(daemon, pickler):
    before = threads(), len(sockets(daemon))
    llm = maskloop.connect(daemon.url)
    unused = pickler.dumps(llm)
    assert threads() == before[0]
    llm.generate(PROSE)
    assert pickler.dumps(llm) == unused
    copies = [pickle.loads(unused) for _ in range(20)]
    assert [copy.generate(PROSE).text for copy in copies] == ["abcd"] * 20
    (thread,) = set(threads()) - set(before[0])
    assert len(sockets(daemon)) == before[1] + 1

    llm.close()
    llm.close()
    with pytest.raises(maskloop.UnavailableError, match="closed"):
        llm.generate(PROSE)
    assert copies[0].generate(PROSE).text == "abcd"
    copies.clear()
    gc.collect()
    thread.join()
    assert (threads(), len(sockets(daemon))) == before


def test_closing_the_only_copy_leaves_nothing_even_after_an_error(daemon):
    before = threads(), len(sockets(daemon))
    with maskloop.connect(daemon.url) as llm, pytest.raises(maskloop.ContextError) as kept:
        llm.generate(PROSE * 5000)
    assert kept.value.__traceback__
    assert (threads(), len(sockets(daemon))) == before


FORKING = """
import gc, os, sys
import maskloop

llm = maskloop.connect(sys.argv[1])
with llm.stream("2", max_tokens=300) as stream:
    first = next(stream).text
    if (child := os.fork()) == 0:
        print(llm.generate("1", output=maskloop.Regex("ab")).value, llm.classify("1", ["abcd", "z"]).value)
        llm.close()
        gc.collect()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    assert first + "".join(chunk.text for chunk in stream) == "z" * 300
print(llm.generate("1", output=bool).text in ("true", "false"), llm.count_tokens("1") > 0)
print(sorted({"mlx", "mlx_lm", "torch", "transformers", "xgrammar"} & sys.modules.keys()))
"""


def test_a_child_uses_its_parents_connection_without_harming_it_and_no_engine_is_imported(daemon):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING, daemon.url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr, done.returncode) == ("ab abcd\nTrue True\n[]\n", "", 0)
