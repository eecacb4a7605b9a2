"""Whether `maskloop batch` fills a table in level memory, and whether one that is killed half way comes out whole.

Each size is run on a scripted model until SIGKILL at the middle row, then to the end, and then once more. The script
stands in for the whole runtime, whose weights would hide any growth. Memory is the peak resident set of each run.
"""

import argparse
import csv
import json
import signal
import subprocess
import sys
import tempfile
import time
from itertools import zip_longest
from pathlib import Path

ROOT = Path(__file__).parent.parent
# A child's peak counts its parent's, so this process must stay small, and imports nothing of maskloop.
BATCH = [sys.executable, "-m", "tests.support.scripted_batch"]
SCHEMA = {"type": "object", "properties": {"echo": {"type": "string"}}, "required": ["echo"]}
MIB_IN_RUSAGE = 2**20 if sys.platform == "darwin" else 2**10


def tickets(count):
    return ([f"{number:07}", f'Ticket {number}, "urgent":\n' + "my card is lost. " * 10] for number in range(count))


def run(folder, last):
    """The status, the answers that were asked for, the peak in MiB, and the seconds."""
    flags = ["--model", folder, "--schema", folder / "schema.json", "--template", "{id}"]
    command = [*BATCH, str(last), *flags, folder / "in.csv", folder / "out.csv"]
    started = time.monotonic()
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    asked, peak = map(int, done.stdout.split())
    return done.returncode, asked, peak / MIB_IN_RUSAGE, time.monotonic() - started


def measure(count):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "schema.json").write_text(json.dumps(SCHEMA))
        with (folder / "in.csv").open("w", newline="") as file:
            csv.writer(file).writerow(["id", "text"])
            csv.writer(file).writerows(tickets(count))
        runs = {"killed": run(folder, count // 2), "resumed": run(folder, 0), "again": run(folder, 0)}
        assert [each[0] for each in runs.values()] == [-signal.SIGKILL, 0, 0], runs
        with (folder / "out.csv").open(newline="") as file:
            rows = csv.reader(file)
            assert next(rows) == ["id", "text", "echo", "overruled", "error"]
            assert all(row == [*given, given[0], "", ""] for row, given in zip_longest(rows, tickets(count)))
    for name, (_, asked, peak, seconds) in runs.items():
        print(f"{count:>9,} rows  {name:8} {asked:>9,} asked  {peak:6.1f} MiB  {seconds:6.1f} s", flush=True)
    return max(peak for _, _, peak, _ in runs.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="it is compared with a tenth as many")
    rows = parser.parse_args().rows
    small, large = measure(rows // 10), measure(rows)
    print(f"Both tables are complete and in order. Ten times the rows take {large / small:.3f} times the memory.")


if __name__ == "__main__":
    main()
