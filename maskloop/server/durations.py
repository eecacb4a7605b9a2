"""How long a model stays loaded, as Ollama's `keep_alive` writes it."""

import math
import re

_UNITS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_PART = re.compile(rf"({_NUMBER})({'|'.join(_UNITS)})")
_DURATION = re.compile(rf"([+-]?)(?:({_NUMBER})|(?:{_PART.pattern})+)")
_LONGEST_TEXT = 100
_FOR_EVER = 2**63 / 1e9
"""Go's durations end here, after 292 years, and Ollama's clients send this for no limit."""

EXPECTED = 'a number of seconds or a duration such as "5m" or "1h30m", or -1 for no limit'


def parse_keep_alive(given: object) -> float:
    """Seconds, from a number or from Go's spelling of a duration. A negative one is infinite. Raises `ValueError`."""
    if isinstance(given, str) and len(given) <= _LONGEST_TEXT and (match := _DURATION.fullmatch(given.strip())):
        parts = (float(number) * _UNITS[unit] for number, unit in _PART.findall(given))
        given = (float(match[2]) if match[2] else sum(parts)) * (-1 if match[1] == "-" else 1)
    if not isinstance(given, int | float) or isinstance(given, bool) or given != given:
        raise ValueError(f"must be {EXPECTED}")
    return float(abs(given)) if 0 <= given < _FOR_EVER else math.inf
