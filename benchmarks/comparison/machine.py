"""The machine's read bandwidth, and the memory of a contender's processes."""

import ctypes
import functools
import os
import re
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

PROBE_BYTES = 2**30
"""Far more than any processor's caches hold."""
PROBE_STREAMS = (1, 3, 5, 7)
"""The best number depends on the prefetchers. Even ones would put the streams in the same cache sets."""


def threads():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


@functools.cache
def _probe():
    """The compiled probe and the memory that it reads, or None with no C compiler."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("probe.c"), f"{folder}/probe.so"
        try:
            subprocess.run(["cc", "-O2", "-march=native", "-shared", "-fPIC", source, "-o", library], check=True)
        except (OSError, subprocess.CalledProcessError):
            return None
        read_all = ctypes.CDLL(library).read_all
    read_all.argtypes = [ctypes.c_void_p, ctypes.c_long, ctypes.c_long]
    return read_all, np.ones((threads(), PROBE_BYTES // threads()), np.uint8)  # numpy asks for huge pages.


def read_bandwidth():
    """Bytes a second at this moment, or None. On a shared machine it moves by the second, so probe beside each turn.
    numpy's loops fall short of what llama.cpp reads."""
    if (probe := _probe()) is None:
        return None
    read_all, data = probe

    def seconds(streams):
        started = time.perf_counter()
        list(pool.map(lambda part: read_all(part.ctypes.data, part.nbytes, streams), data))
        return time.perf_counter() - started

    with ThreadPoolExecutor(len(data)) as pool:
        return data.nbytes / min(map(seconds, PROBE_STREAMS))


def listener(host, port):
    """The local process that listens there, if it can be found."""
    if host in ("127.0.0.1", "::1", "localhost"):
        with suppress(psutil.Error):
            for connection in psutil.net_connections("tcp"):
                if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port:
                    return connection.pid
    return None


def restart_peak(pid):
    """Whether `peak_bytes` now counts from this moment. Linux keeps the peak, so nothing polls during a turn."""
    try:
        for process in _family(pid):
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    except (OSError, psutil.Error):
        return False
    return True


def peak_bytes(pid):
    """What a process and its descendants hold now, with each page counted once, plus each one's fall from its peak.

    Their plain PSS would be too low, as it shares the libraries' pages with the other contenders.
    """
    total, files = 0, Counter()
    for process in _family(pid):
        with suppress(FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess):
            report = "".join(Path(f"/proc/{process.pid}/{name}").read_text() for name in ("status", "smaps_rollup"))
            kib = Counter({name: int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", report)})
            total += (kib["Pss_Anon"] + kib["VmHWM"] - kib["VmRSS"]) * 1024
            files |= Counter({each.path: each.rss - each.anonymous for each in process.memory_maps()})
    return total + files.total()


def _family(pid):
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]
