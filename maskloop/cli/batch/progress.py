"""What standard error shows: a bar on a terminal, a line now and then in a log, and the lines that fail."""

import sys
import threading
import time
from dataclasses import astuple, dataclass
from typing import Any

from tqdm import tqdm

from maskloop import limits
from maskloop.cli.batch.records import Ending
from maskloop.cli.text import one_line
from maskloop.errors import MaskloopError
from maskloop.types import Result


@dataclass
class Tally:
    finished: int = 0
    closed: int = 0
    cut: int = 0
    incomplete: int = 0
    """Answers that were cut off under a constraint, which makes them of no use."""
    errors: int = 0

    @property
    def total(self) -> int:
        return sum(astuple(self))

    def count(self, ending: Ending, *, constrained: bool) -> None:
        self.finished += ending == "finished"
        self.closed += ending == "closed"
        self.cut += ending == "cut" and not constrained
        self.incomplete += ending == "cut" and constrained
        self.errors += ending == "error"

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def __str__(self) -> str:
        counts = {"finished": self.finished, "closed early": self.closed}
        counts |= {"cut off": self.cut + self.incomplete, "failed": self.errors}
        return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count or name == "finished")


class Bar(tqdm):  # type: ignore[type-arg]  # It takes no argument at run time.
    monitor_interval = 0  # Otherwise tqdm leaves a thread behind.


Bar.set_lock(threading.RLock())  # tqdm's own lock is a named semaphore, which a kill would leak.


def remark(message: str) -> None:
    """Prints one line on standard error, above the bar if there is one."""
    Bar.write(one_line(message), file=sys.stderr)


class ProgressReport:
    """Reports one run. `earlier` lines have records already, and `left` is None if the rest can't be counted."""

    def __init__(self, earlier: int, left: int | None) -> None:
        self.tally = Tally()
        """How this run's records ended."""
        self._overruled = 0
        self._earlier = earlier
        self._total = None if left is None else earlier + left
        self._bar: Bar | None = None
        self._started = self._reported = time.monotonic()
        self._before_start = earlier
        if left is not None:
            remark(f"Resuming: {earlier:,} done, {left:,} to go." if earlier else f"{left:,} line(s) to go.")

    def start(self) -> None:
        """The model has loaded, so the time from now on says how long the rest will take."""
        self._started = self._reported = time.monotonic()
        self._before_start = self._earlier + self.tally.total
        if sys.stderr.isatty():
            # Answers end in bursts, so only the mean of the whole run predicts anything.
            self._bar = Bar(
                total=self._total, initial=self._before_start, unit="line", smoothing=0, miniters=1, dynamic_ncols=True
            )

    def add(self, number: int, id_: object, outcome: Result[Any] | MaskloopError, *, constrained: bool) -> None:
        if isinstance(outcome, MaskloopError):
            self.tally.count("error", constrained=constrained)
            self._name(number, id_, outcome)
        elif outcome.closed_early:
            self.tally.count("closed", constrained=constrained)
        else:
            self.tally.count("cut" if outcome.finish_reason == "length" else "finished", constrained=constrained)
        self._overruled += not isinstance(outcome, MaskloopError) and bool(outcome.overruled)
        if self._bar is not None:
            self._bar.set_postfix_str(f"{self.tally.errors:,} failed" if self.tally.errors else "", refresh=False)
            self._bar.update()
        elif (now := time.monotonic()) >= self._reported + limits.BATCH_REPORT_SECONDS:
            self._reported = now
            done, elapsed = self._earlier + self.tally.total, now - self._started
            remark(Bar.format_meter(done, self._total or 0, elapsed, ncols=0, unit="line", initial=self._before_start))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._overruled:
            remark(f'Note: the model was overruled in {self._overruled:,} answer(s); see "overruled" in their records.')

    def _name(self, number: int, id_: object, error: MaskloopError) -> None:
        if self.tally.errors <= limits.BATCH_REMARKS:
            remark(f"line {number}{'' if id_ is None else f' (id {id_!r:.60})'}: {error!s:.500}")
        elif self.tally.errors == limits.BATCH_REMARKS + 1:
            remark("More lines have failed. The output file has their errors.")
