"""The supervisor's start. All that is loaded here is shared by every worker."""

import gc
import json
import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

from maskloop import limits
from maskloop.errors import UnavailableError
from maskloop.grammar.protocol import GrammarSpec
from maskloop.grammar.workers.messages import Socket, receive, send
from maskloop.grammar.xgrammar_internals import import_without_torch
from maskloop.process import memory, open_files

_COMMON_FORMATS = ("date", "date-time", "email", "uri", "uuid")
_WARM_UP = GrammarSpec("schema", json.dumps({"properties": {name: {"format": name} for name in _COMMON_FORMATS}}))


def main(fd: int, reports: int, parent: int) -> None:
    """Takes the vocabularies, answers with None or an `UnavailableError`, then supervises."""
    program = Socket(fileno=fd)
    gc.disable()  # Nearly all that the start makes is kept, so collections would find nothing.
    _make_way()
    open_files.allow(limits.OPEN_FILES)  # Each grammar in use takes several, and macOS starts a process with 256.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Whatever the program ignores is inherited. Ignoring SIGCHLD would lose the workers' exit statuses.
    for number in (signal.SIGCHLD, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    signal.alarm(limits.WORKER_START_SECONDS)
    try:
        import_without_torch()
        from maskloop.grammar.compile.compiler import Compiler
        from maskloop.grammar.compile.lowering import lower
        from maskloop.grammar.workers.supervisor import Supervisor

        lower(_WARM_UP)  # The formats' automata are cached, and building them now overlaps the model's load.
        signal.alarm(0)  # The model may take any time to load.
        with program.makefile("rb") as source:
            compilers = list(map(Compiler, receive(source)))
        for compiler in compilers:
            compiler.compile(_WARM_UP).check("{}")
    except Exception as error:
        with suppress(ConnectionError):
            send(program, UnavailableError(f"constraints need xgrammar, which can't be loaded: {error}"))
        return
    gc.freeze()  # A collection in a worker would otherwise copy every page.
    gc.enable()
    memory.trim()
    with suppress(ConnectionError):
        send(program, None)
        Supervisor(program, socket.socket(fileno=reports), compilers).run(parent)


def _make_way() -> None:
    """Keeps workers out of the model's way. Many outweigh it at any priority, so on Linux they get half the cores."""
    os.nice(limits.WORKER_NICENESS)
    if sys.platform == "linux":
        cores = sorted(os.sched_getaffinity(0))
        with suppress(OSError):  # A sandbox may forbid it.
            os.sched_setaffinity(0, cores[len(cores) // 2 :])
        with suppress(OSError):  # If memory runs out, the kernel ends a worker first, whose requests run again.
            Path("/proc/self/oom_score_adj").write_text("1000")
