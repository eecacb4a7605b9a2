"""The README's first command: the time from its start to its exit, and the peak memory of all its processes.

    python benchmarks/startup.py --other ../main

Both checkouts run on this Python, in turns, and each needs its kernel built. Memory is read only on Linux.
"""

import argparse
import os
import resource
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
from comparison.machine import peak_bytes

HERE = Path(__file__).resolve().parents[1]
COMMAND = ["run", "--schema", "examples/person.schema.json", "Ada is 36 and lives in London."]
POLL_SECONDS = 0.05


def start(checkout, flags):
    return subprocess.Popen(
        [sys.executable, "-m", "maskloop", *COMMAND, *flags],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": str(checkout)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    said = process.communicate()[1]
    if process.returncode:
        sys.exit(f"the command failed:\n{said}")


def cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def times(checkout, flags):
    started, spent = time.perf_counter(), cpu_seconds()
    finish(start(checkout, flags))
    return {"seconds": time.perf_counter() - started, "CPU seconds": cpu_seconds() - spent}


def memory(checkout, flags):
    """Polling takes CPU time from the command, so memory has a run of its own."""
    process, most = start(checkout, flags), 0
    while process.poll() is None:
        with suppress(psutil.Error):  # A process may end while it is read.
            most = max(most, peak_bytes(process.pid))
        time.sleep(POLL_SECONDS)
    finish(process)
    return {"peak MiB": most / 2**20}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--other", type=Path, metavar="CHECKOUT", help="a checkout to compare with")
    parser.add_argument("--model", help="default: the command's own")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    flags = ["--model", arguments.model] if arguments.model else []
    checkouts = {"this": HERE} | ({"other": arguments.other.resolve()} if arguments.other else {})
    measures = [times, memory] if sys.platform == "linux" else [times]

    for checkout in checkouts.values():  # This downloads the model, and fills the disk's cache.
        finish(start(checkout, flags))
    figures = {}
    for turn in range(arguments.rounds):
        for measure in measures:
            for name in sorted(checkouts, reverse=turn % 2 == 1):
                for figure, value in measure(checkouts[name], flags).items():
                    figures.setdefault(figure, {each: [] for each in checkouts})[name].append(value)

    for figure, values in figures.items():
        line = f"{figure:12}" + "".join(f"  {name} {median(each):8.2f}" for name, each in values.items())
        if arguments.other:
            ratios = [this / other for this, other in zip(values["this"], values["other"], strict=True)]
            line += f"  ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(line)


if __name__ == "__main__":
    main()
