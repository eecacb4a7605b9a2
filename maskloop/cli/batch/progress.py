"""What standard error shows: a bar on a terminal, a line now and then in a log, and the lines that fail."""

import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from maskloop import limits
from maskloop.cli.batch.records import Ending
from maskloop.cli.text import one_line
from maskloop.errors import MaskloopError
from maskloop.process.bar import Bar
from maskloop.types import Result

T = TypeVar("T")

Tally = Counter[str]
"""How many lines there are of each `counted_as`."""


def counted_as(ending: Ending, constrained: bool) -> str:
    """An answer that was cut off under a constraint is of no use, so it is counted apart."""
    return "incomplete" if ending == "cut" and constrained else ending


def summary(tally: Tally) -> str:
    counts = {"finished": tally["finished"], "closed early": tally["closed"]}
    counts |= {"cut off": tally["cut"] + tally["incomplete"], "failed": tally["error"]}
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count or name == "finished")


def remark(message: str) -> None:
    Bar.write(one_line(message), file=sys.stderr)


def watched(items: Iterable[T], doing: str, unit: str, total: int | None = None) -> Iterator[T]:
    """The items of a pass over the input, which a terminal shows if it takes a while."""
    yield from Bar(items, doing, total, leave=False, unit=unit, delay=1, disable=not sys.stderr.isatty())


class ProgressReport:
    """Reports one run. `earlier` lines have records already, and `left` is None if the rest can't be counted."""

    def __init__(self, earlier: int, left: int | None, unit: str) -> None:
        self.tally = Tally()
        """How this run's records ended."""
        self._overruled = 0
        self._earlier, self._unit = earlier, unit
        self._total = None if left is None else earlier + left
        self._bar: Bar | None = None
        self._started = self._reported = time.monotonic()
        self._before_start = earlier
        if left is not None:
            remark(f"Resuming: {earlier:,} done, {left:,} to go." if earlier else f"{left:,} {unit}(s) to go.")

    def start(self) -> None:
        """The model has loaded, so the time from now on says how long the rest will take."""
        self._started = self._reported = time.monotonic()
        self._before_start = self._earlier + self.tally.total()
        if sys.stderr.isatty():
            # Answers end in bursts, so only the mean of the whole run predicts anything.
            self._bar = Bar(
                total=self._total,
                initial=self._before_start,
                unit=self._unit,
                smoothing=0,
                miniters=1,
                dynamic_ncols=True,
            )

    def add(self, number: int, id_: object, outcome: Result[Any] | MaskloopError, *, constrained: bool) -> None:
        if isinstance(outcome, MaskloopError):
            self.tally["error"] += 1
            if self.tally["error"] <= limits.BATCH_REMARKS:
                remark(f"{self._unit} {number}{'' if id_ is None else f' (id {id_!r:.60})'}: {outcome!s:.500}")
            elif self.tally["error"] == limits.BATCH_REMARKS + 1:
                remark(f"More {self._unit}s have failed. The output file has their errors.")
        else:
            ending: Ending = "cut" if outcome.finish_reason == "length" else "finished"
            self.tally["closed" if outcome.closed_early else counted_as(ending, constrained)] += 1
            self._overruled += bool(outcome.overruled)
        if self._bar is not None:
            self._bar.set_postfix_str(f"{self.tally['error']:,} failed" if self.tally["error"] else "", refresh=False)
            self._bar.update()
        elif (now := time.monotonic()) >= self._reported + limits.BATCH_REPORT_SECONDS:
            self._reported = now
            done, elapsed = self._earlier + self.tally.total(), now - self._started
            remark(
                Bar.format_meter(done, self._total or 0, elapsed, ncols=0, unit=self._unit, initial=self._before_start)
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._overruled:
            remark(f'Note: the model was overruled in {self._overruled:,} answer(s); see "overruled" in their records.')
