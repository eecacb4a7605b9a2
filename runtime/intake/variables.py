"""`chat_template_kwargs`: the caller's own variables for the chat template."""

import json
from typing import Any

from maskloop import limits
from maskloop.errors import ArgumentError
from maskloop.process import throttle
from maskloop.runtime.intake.options import Options

_SWITCHES = ("enable_thinking", "thinking")
"""Templates know `think` by these names."""


def template_variables(options: Options) -> tuple[int | str, dict[str, Any]]:
    """The request's `think`, and its other variables. A variable that turns thinking on or off is only the default
    for `think`, so that the prompt and the engine can't disagree. Raises `ArgumentError`."""
    variables: dict[str, Any] = dict(options.get("chat_template_kwargs") or {})
    _check_depth(variables, limits.TEMPLATE_VARIABLES_DEPTH)
    try:
        size = len(json.dumps(variables, ensure_ascii=False).encode())
    except ValueError as error:  # It has half a surrogate pair, or an integer too long to print.
        raise ArgumentError(f"chat_template_kwargs can't be written as JSON in UTF-8: {error}") from None
    if size > limits.TEMPLATE_VARIABLES_BYTES:
        raise ArgumentError(
            f"chat_template_kwargs has {size:,} bytes, and the limit is {limits.TEMPLATE_VARIABLES_BYTES:,}; send less"
        )
    if not isinstance(given := variables.get("enable_thinking"), bool | None):
        raise ArgumentError(f"enable_thinking in chat_template_kwargs must be true or false, not {given!r:.60}")
    switches = [variables.pop(name) for name in _SWITCHES if isinstance(variables.get(name, ""), bool | None)]
    think = options.get("think")
    return any(switches) if think is None else think, variables


def _check_depth(value: object, levels: int) -> None:
    throttle.spend()
    if isinstance(value, dict | list):
        if not levels:
            raise ArgumentError(
                f"chat_template_kwargs is nested deeper than the limit of {limits.TEMPLATE_VARIABLES_DEPTH} levels"
            )
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, levels - 1)
