"""What happened in a simulation, in order."""

from collections.abc import Sequence
from dataclasses import dataclass

_SHOWN = 40


@dataclass(frozen=True)
class Event:
    """`requests` are those that it concerns. They are numbered from 1, in the order that they were made."""

    time: float
    name: str
    requests: tuple[int, ...] = ()

    def __str__(self) -> str:
        whose = f"  request {', '.join(map(str, self.requests))}" if self.requests else ""
        return f"{self.time * 1e3:10.1f} ms  {self.name:<18}{whose}".rstrip()


def tail(trace: Sequence[Event]) -> str:
    earlier = [f"  ... {len(trace) - _SHOWN} earlier events"] if len(trace) > _SHOWN else []
    return "\n".join([*earlier, *map(str, trace[-_SHOWN:])])
