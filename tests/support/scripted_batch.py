"""`maskloop batch` in a process of its own, on a scripted model that answers `{"echo": PROMPT}`.

Run it as `python -m tests.support.scripted_batch LAST ARGUMENTS...`. The process kills itself with SIGKILL when it is
asked for answer number LAST, or never if that is 0. Either way it first prints how many answers it was asked for, and
its peak memory in the units of `getrusage`. Any folder will do for `--model`.
"""

import json
import os
import resource
import signal
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from maskloop import Runtime
from maskloop.cli import flags, main
from maskloop.testing.rig import Rig
from maskloop.testing.world import InstantWorld


def run(last, arguments):
    asked = 0

    def report():
        print(asked, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, flush=True)

    def reply(call):
        nonlocal asked
        if call.options.get("raw"):  # This is the command's check of the grammar.
            return None
        asked += 1
        if asked == last:
            report()
            os.kill(os.getpid(), signal.SIGKILL)
        return json.dumps({"echo": call.prompt})

    @asynccontextmanager
    async def open_(**_):
        rig = Rig(InstantWorld(), reply)
        async with rig.host.running():
            yield rig

    Runtime.open, flags.find_model = open_, lambda given: {"model": Path(given.model)}
    try:
        return main(["batch", *arguments])
    finally:
        report()


if __name__ == "__main__":
    sys.exit(run(int(sys.argv[1]), sys.argv[2:]))
