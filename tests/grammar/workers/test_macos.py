"""macOS's small socket buffers, its error for a closed peer, and a fork's memory, wherever the tests run."""

import ctypes
import os
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from maskloop import Regex, limits
from maskloop.engine.masks import MaskRequest, Masks
from maskloop.grammar.protocol import Vocabulary, mask_allows
from maskloop.grammar.spec.constraint import resolve
from maskloop.grammar.workers import batching, footprint
from maskloop.grammar.workers.client import WorkerClient
from maskloop.grammar.workers.messages import Build, socket_pair
from maskloop.grammar.workers.pool import Pool
from maskloop.grammar.workers.remote import RemoteGrammar
from maskloop.limits import MIB
from tests.support import daemons
from tests.support.like_macos import sitecustomize
from tests.support.workers import reply

LIKE_MACOS = {"PYTHONPATH": os.pathsep.join([str(Path(sitecustomize.__file__).parent), *sys.path])}
TOKENS = 150_000
"""As Qwen has, so that a mask is over twice the buffer."""


def test_a_socket_takes_a_calls_masks_in_one_write_whatever_the_default(monkeypatch):
    def small_pair(make=socket.socketpair):
        ends = make()
        for end in ends:
            sitecustomize.small_buffers(end, socket.SOL_SOCKET, socket.SO_SNDBUF, 0)
        return ends

    monkeypatch.setattr(socket, "socketpair", small_pair)
    near, far = socket_pair()
    with near, far:
        far.setblocking(False)
        assert far.send(bytes(TOKENS)) == TOKENS


def test_masks_cross_small_buffers_and_outlive_peers_that_are_not_connected(monkeypatch):
    def matches(_=None):
        with closing(grammar.matcher()) as matcher:
            return allowed(matcher)

    def allowed(matcher):
        mask = matcher.mask()
        return [token for token in (7, 8, 77, 77_777, 149_999) if mask_allows(mask, token)]

    monkeypatch.setenv("PYTHONPATH", LIKE_MACOS["PYTHONPATH"])
    sitecustomize.imitate(monkeypatch.setattr)
    before, sevens = set(psutil.Process().children()), [7, 77, 77_777]
    with closing(Pool()) as pool:
        pool.start(Vocabulary([b"%d" % number for number in range(TOKENS)], frozenset()))
        (supervisor,) = set(psutil.Process().children()) - before
        spec = resolve(Regex("7+")).spec
        with closing(WorkerClient(pool, spec, compiles=True)) as client:
            grammar = RemoteGrammar(pool, client.call(Build(spec), 60))
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(matches, range(8))) == [sevens] * 8
        with closing(grammar.matcher()) as matcher:
            assert allowed(matcher) == sevens
            for worker in supervisor.children():
                worker.kill()
            for _ in range(5000):  # The request is larger than the buffer too.
                matcher.accept(7)
            assert allowed(matcher) == sevens
        monkeypatch.setattr(batching, "sys", SimpleNamespace(platform="darwin"))
        for room in (MIB, 1):  # With no room in the shared memory, the masks cross the socket.
            monkeypatch.setattr(limits, "SHARED_REPLY_BYTES", room)
            with closing(masks := Masks()), closing(channel := masks.open(grammar.matcher())):
                for _ in range(5000):
                    channel.matcher.accept(7)
                for _ in range(2):
                    positions = reply(masks, channel, MaskRequest(picked=[7, 77])).positions
                    assert [(each.allows(77_777), each.allows(8)) for each in positions] == [(True, False)] * 3
                    for worker in supervisor.children():
                        worker.kill()
        assert set(psutil.Process().children()) - before == {supervisor}
        supervisor.kill()
        assert matches() == sevens


def test_the_daemon_takes_a_client_that_is_not_connected_as_one_that_has_left(talker):
    with daemons.running(talker, env=LIKE_MACOS) as daemon:
        url = f"{daemon.url}/v1/chat/completions"
        body = {"model": str(talker), "messages": [{"role": "user", "content": daemons.ENDLESS}], "stream": True}
        with httpx.stream("POST", url, json=body) as response:
            next(response.iter_lines())
        daemon.wait_for("request ended", outcome="cancelled")
        reply = httpx.post(url, json=body | {"stream": False, "max_tokens": 3})
        assert reply.json()["choices"][0]["message"]["content"] == "zzz"
        assert [line for line in daemon.log if '"level": "error"' in line or "Traceback" in line] == []


FORKING = f"""
import os, sys
inherited = bytearray(b"x" * {64 * MIB})
if os.fork():
    os.wait()
else:
    while input(f"{{os.getpid()}}\\n") == "copy":
        inherited[::4096] = bytes(len(inherited) // 4096)
"""


def test_a_forks_footprint_has_the_pages_that_it_has_copied_and_not_those_that_it_shares():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", FORKING], **pipes) as parent:
        child = int(parent.stdout.readline())
        sharing = footprint.footprint(child)
        print("copy", file=parent.stdin, flush=True)
        parent.stdout.readline()
        copied = footprint.footprint(child)
        parent.communicate("end\n")
    assert sharing < 16 * MIB
    assert 60 * MIB < copied - sharing < 70 * MIB
    with pytest.raises(psutil.Error):
        footprint.footprint(child)


def test_on_macos_the_footprint_is_the_kernels_own_figure_with_compressed_pages(monkeypatch):
    def proc_pid_rusage(pid, flavour, buffer):
        """Version 0 is a UUID and ten counters, of which the resident size and the footprint are the 7th and 8th."""
        usage = struct.pack("16s10Q", b"", 1, 2, 3, 4, 5, 6, 20 * MIB, 900 * MIB, 9, 10)
        assert (flavour, ctypes.sizeof(buffer._obj)) == (0, len(usage))
        ctypes.memmove(buffer, usage, len(usage))
        return 0 if pid == 7 else -1

    monkeypatch.setattr(psutil, "MACOS", True)
    monkeypatch.setattr(footprint, "_system", lambda: SimpleNamespace(proc_pid_rusage=proc_pid_rusage))
    assert footprint.footprint(7) == 900 * MIB
    with pytest.raises(psutil.NoSuchProcess):
        footprint.footprint(8)
