"""The values of an `enum.Flag`: its members, in any combination. Pydantic's own schema lists only the members."""

import enum
import functools
import itertools
import operator

from pydantic.json_schema import JsonSchemaValue

from maskloop import limits
from maskloop.grammar.compile.schema.documents import EXTENSION
from maskloop.process import throttle


def keywords(cls: type[enum.Flag]) -> JsonSchemaValue:
    """They replace "enum"."""
    values = {member.value for member in cls.__members__.values() if member.value > 0}
    every = functools.reduce(operator.or_, values, 0)
    step = every & -every or 1
    span: JsonSchemaValue = {"type": "integer", "minimum": 0, "maximum": every}
    if step > 1:
        span["multipleOf"] = step
    if all(1 << bit in values for bit in range(step.bit_length() - 1, every.bit_length())):
        return span
    combinations = {0}
    for value in values:
        throttle.spend(len(combinations) // 16)
        combinations |= {each | value for each in combinations}
        if len(combinations) > limits.FLAG_COMBINATIONS:
            return span | {EXTENSION: {"validator": cls.__name__}}
    return span | {EXTENSION: {"enum": sorted(combinations)}}


def legend(cls: type[enum.Flag]) -> str:
    """A model can't tell what the numbers stand for unless it is told."""
    members = {name: member.value for name, member in cls.__members__.items() if member.value > 0}
    if len(members) > limits.SPELT_FLAGS:
        listed = ", ".join(f"{name} = {value}" for name, value in members.items())
        return f"The sum of the flags that apply, or 0 for none: {listed}"
    names: dict[int, str] = {}
    for count in range(len(members) + 1):
        for chosen in itertools.combinations(members, count):
            value = functools.reduce(operator.or_, (members[name] for name in chosen), 0)
            names.setdefault(value, " and ".join(chosen) or "none")
    return ", ".join(f"{name} = {value}" for value, name in sorted(names.items()))
