"""`maskloop batch` in a process of its own, on a scripted model that answers `{"echo": PROMPT}`.

Run it as `python -m tests.support.scripted_batch LAST ARGUMENTS...`. The process kills itself with SIGKILL when it is
asked for answer number LAST, or never if that is 0. Either way it first prints how many answers it was asked for, and
its peak memory in the units of `getrusage`. Any folder will do for `--model`.
"""

import asyncio
import json
import os
import resource
import signal
import sys
from pathlib import Path

from maskloop import Runtime
from maskloop.cli import flags, main
from maskloop.runtime import report
from tests.support.batches import Echo, result


class Doomed(Echo):
    """It remembers no request, since that would count as the command's memory."""

    def __init__(self, last):
        super().__init__()
        self.last, self.count = last, 0

    async def generate(self, prompt, **_):
        self.count += 1
        if self.count == self.last:
            self.report()
            os.kill(os.getpid(), signal.SIGKILL)
        for _ in range(20 if self.count % 7 == 0 else 0):  # Answers end out of order, as a real batch's do.
            await asyncio.sleep(0)
        return result(json.dumps({"echo": prompt}))

    def report(self):
        print(self.count, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, flush=True)


if __name__ == "__main__":
    model = Doomed(int(sys.argv[1]))
    Runtime.open, flags.find_model = model.open, lambda given: {"model": Path(given.model)}
    report.precheck = lambda *_, **__: None
    status = main(["batch", *sys.argv[2:]])
    model.report()
    sys.exit(status)
