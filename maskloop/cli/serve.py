"""Serve the model over OpenAI's and Ollama's HTTP APIs."""

import argparse
import dataclasses
import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from maskloop import limits
from maskloop.cli import flags
from maskloop.errors import ArgumentError
from maskloop.server.settings import Settings
from maskloop.sizing.units import parse_bytes

_LEVELS = ("debug", "info", "warning", "error")
_LISTS = {"aliases": "alias", "allow_hosts": "allow_host", "allow_origins": "allow_origin"}
_HOST = r"[\w.:\[\]-]+"
_READERS: dict[str, tuple[Callable[[str], Any], Callable[[Any], object], str]] = {
    "port": (int, range(65536).__contains__, "a number from 0 to 65535"),
    "max_body": (partial(parse_bytes, least=1), bool, "a size, such as 16MiB"),
    "max_requests": (int, range(1, limits.REQUESTS + 1).__contains__, f"a number from 1 to {limits.REQUESTS}"),
    "timeout": (float, lambda value: value > 0, "a number of seconds above 0"),
    "grace": (float, lambda value: 0 <= value < math.inf, "a number of seconds"),
    "allow_hosts": (str, re.compile(rf"\*|{_HOST}").fullmatch, "a host's name or address, or *"),
    "allow_origins": (
        str,
        re.compile(rf"\*|null|[\w+.-]+://(\*|{_HOST}/?)").fullmatch,
        "like https://app.example:8443, chrome-extension://* or *",
    ),
    "log_level": (str.lower, _LEVELS.__contains__, f"one of {', '.join(_LEVELS)}"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=run)
    parser.epilog = "Each flag can be a variable instead: MASKLOOP_PORT for --port, and so on. A list takes commas."
    parser.epilog += " MASKLOOP_API_KEY holds one key, and MASKLOOP_API_KEYS a list. Both keep keys out of `ps`."
    flags.add_model(parser)
    add = parser.add_argument_group("the server").add_argument
    add("--alias", action="append", metavar="NAME", help="another name for the model; may be repeated")
    add("--host", metavar="H", help=f"the address to listen on; default: {Settings.host}")
    add("--port", metavar="P", help=f"default: {Settings.port}; 0 takes a free one")
    add(
        "--api-key", action="append", metavar="KEY", help="require a bearer token; may be repeated, one for each caller"
    )
    add("--allow-host", action="append", metavar="NAME", help="a Host to answer to, beside loopback's")
    add("--allow-origin", action="append", metavar="ORIGIN", help="a site whose pages may call the server")
    add("--max-body", metavar="SIZE", help=f"default: {Settings.max_body // limits.MIB}MiB")
    add("--max-requests", metavar="N", help=f"open at once, waiting or running; default: {Settings.max_requests}")
    add("--timeout", metavar="SECONDS", help="for one answer, queueing included; default: none")
    add("--grace", metavar="SECONDS", help=f"for open requests to end after SIGTERM; default: {Settings.grace:g}")
    add("--log-level", metavar="LEVEL", help=f"{', '.join(_LEVELS)}; default: {Settings.log_level}")


def run(arguments: argparse.Namespace) -> None:
    chosen = settings(arguments)
    from maskloop.server.daemon import serve  # Here, so that --help is quick.

    serve(chosen)


def settings(arguments: argparse.Namespace) -> Settings:
    """A flag wins over its variable. MASKLOOP_CONTEXT is left to the runtime, for which it is a cap."""
    values: dict[str, Any] = {"context": arguments.context, "api_keys": _keys(arguments.api_key)}
    for name in {field.name for field in dataclasses.fields(Settings)} - values.keys():
        flag = _LISTS.get(name, name)
        source, text = f"--{flag.replace('_', '-')}", getattr(arguments, flag)
        if text is None:
            text = os.environ.get(source := f"MASKLOOP_{flag.upper()}")
        if text is None:
            continue
        if name in _LISTS:
            parts = (text if isinstance(text, str) else ",".join(text)).split(",")
            values[name] = tuple(_read(name, part, source) for part in map(str.strip, parts) if part)
        elif text.strip():
            values[name] = _read(name, text.strip(), source)
    return Settings(**values)


def _keys(flags: list[str] | None) -> tuple[str, ...]:
    """A key may hold a comma, and a part of one must never pass for a key. So a list has a variable of its own."""
    given = [("--api-key", key) for key in flags or ()]
    if not given and (key := os.environ.get("MASKLOOP_API_KEY")) is not None:
        given.append(("MASKLOOP_API_KEY", key))
    if not flags and (keys := os.environ.get("MASKLOOP_API_KEYS")) is not None:
        given += [("a key in MASKLOOP_API_KEYS", key) for key in keys.split(",")]
    for source, key in given:
        if not key.strip():  # Most likely a secret that failed to arrive.
            raise ArgumentError(f"{source} is empty; give a key, or leave it out to serve without one")
    return tuple(key.strip() for _, key in given)


def _read(name: str, text: str, source: str) -> object:
    parse, is_valid, wanted = _READERS.get(name, (str, bool, ""))
    with suppress(ValueError):
        if is_valid(value := parse(text)):
            return value
    raise ArgumentError(f"{source} must be {wanted}, not {text!r:.60}")
