"""Serve one model or several over OpenAI's, Anthropic's and Ollama's HTTP APIs."""

import argparse
from typing import Any

from maskloop import limits, server
from maskloop.cli import flags

_SEVERAL = """Repeat --model for several; the first answers a request that names none. --alias, --revision, --adapter,
--context and --quantize belong only to the --model before them. To set --context or --quantize for every model, put it
ahead of the first --model."""


class _ForLastModel(argparse.Action):
    """Keeps each `--model` in `named`, with the flags that follow it. One that comes before any is kept as usual."""

    def __call__(self, _: object, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if self.dest == "model":
            namespace.named = [*namespace.named, {}]
        own = namespace.named[-1] if namespace.named else vars(namespace)
        own[self.dest] = [*(own.get("alias") or ()), value] if self.dest == "alias" else value


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = f"{parser.description} {_SEVERAL}"
    parser.epilog = "Each flag can be a variable instead: MASKLOOP_PORT for --port, and so on. A list takes commas."
    parser.epilog += " MASKLOOP_API_KEY holds one key, and MASKLOOP_API_KEYS a list. Both keep keys out of `ps`."
    parser.set_defaults(named=())
    flags.add_model(parser, action=_ForLastModel)
    add = parser.add_argument_group("the server").add_argument
    add("--alias", action=_ForLastModel, metavar="NAME", help="another name for the model; may be repeated")
    stays = f"{limits.KEEP_ALIVE_SECONDS / 60:g}m with several models, and no limit (-1) with one"
    add(
        "--keep-alive", metavar="TIME", help=f"how long an idle model stays loaded, such as 90s or 1h; default: {stays}"
    )
    add("--host", metavar="H", help=f"the address to listen on; default: {server.HOST}")
    add("--port", metavar="P", help=f"default: {server.PORT}; 0 takes a free one")
    add("--api-key", action="append", metavar="KEY", help="require a bearer token; repeat it for each caller")
    add("--allow-host", action="append", metavar="NAME", help="a Host to answer to, beside loopback's")
    add("--allow-origin", action="append", metavar="ORIGIN", help="a site whose pages may call the server")
    usual, with_images = limits.BODY_BYTES // limits.MIB, limits.IMAGE_BODY_BYTES // limits.MIB
    add("--max-body", metavar="SIZE", help=f"default: {usual}MiB, or {with_images}MiB if a model sees images")
    add("--max-requests", metavar="N", help=f"open at once, waiting or running; default: {limits.OPEN_REQUESTS}")
    add("--timeout", metavar="SECONDS", help="for one answer, queueing and loading included; default: none")
    add("--grace", metavar="SECONDS", help=f"for open requests to end after SIGTERM; default: {limits.GRACE_SECONDS:g}")
    add("--log-level", metavar="LEVEL", help=f"debug, info, warning, error; default: {server.LOG_LEVEL}")


def run(arguments: argparse.Namespace) -> None:
    from maskloop.server.settings import Settings  # Imported here, so that --help is quick.

    settings = Settings.read(vars(arguments))
    from maskloop.server.daemon import serve  # Imported last, so that a wrong setting is reported at once.

    serve(settings)
