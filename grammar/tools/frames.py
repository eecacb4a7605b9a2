"""A frame is the text around a call's name and arguments. Most of it is fixed, and the rest is left to the model.

A frame is a string in which a few characters from Unicode's private area stand for the parts that vary. It can be
filled in, read as a regex, or lowered to rules, so that writing, parsing and masks can't disagree.
"""

import re
from itertools import product

from maskloop import limits

TOOL, NUMBER, ID, GAP, _OPEN, _OR, _CLOSE = map(chr, range(0xE000, 0xE007))
"""`TOOL` is the tool's name, `NUMBER` and `ID` tell the call from others, and `GAP` is any whitespace or none."""

RUNS = {NUMBER: ("[0-9]", 1, 4), ID: ("[0-9A-Za-z_]", 1, 32), GAP: (r"[ \n]", 0, limits.WHITESPACE_RUN)}
"""For each part that the model writes freely: a class of characters, and the fewest and the most of them."""

_PARTS = re.compile(f"{_OPEN}[^{_CLOSE}]*{_CLOSE}|[{TOOL}-{GAP}]|[^{TOOL}-{_CLOSE}]+")
_FIXED_START = re.compile(f"[^{TOOL}-{_CLOSE}]*")


def either(*frames: str) -> str:
    """A choice among frames that hold no choice themselves. The first is the one that `filled` writes."""
    return _OPEN + _OR.join(frames) + _CLOSE


def parts(frame: str) -> list[str | list[str]]:
    """Each part is a fixed text, one of the characters that stand for something, or a list of frames to choose from."""
    return [part[1:-1].split(_OR) if part[0] == _OPEN else part for part in _PARTS.findall(frame)]


def call_id(index: int) -> str:
    """The id of a call in a prompt. Mistral's templates refuse all but nine letters and digits."""
    return f"call{index:05}"


def filled(frame: str, name: str = "", index: int = 0) -> str:
    """The frame as it is written for the call at `index`."""
    values = {TOOL: name, NUMBER: str(index), ID: call_id(index), GAP: ""}
    return "".join(
        filled(part[0], name, index) if isinstance(part, list) else values.get(part, part) for part in parts(frame)
    )


def choices(frame: str) -> list[str]:
    """Every frame that its choices can make."""
    return ["".join(each) for each in product(*(part if isinstance(part, list) else [part] for part in parts(frame)))]


def fixed_start(frame: str) -> str:
    """The text before the first part that varies."""
    return next(_FIXED_START.finditer(frame))[0]


def pattern(frame: str) -> str:
    """The frame as a regex with no groups."""

    def regex(part: str | list[str]) -> str:
        if isinstance(part, list):
            return f"(?:{'|'.join(map(pattern, part))})"
        if part in RUNS:
            return "{}{{{},{}}}".format(*RUNS[part])
        return '[^\\n"<>]{1,512}?' if part == TOOL else re.escape(part)

    return "".join(map(regex, parts(frame)))
