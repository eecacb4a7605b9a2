"""The daemon's log: one JSON object a line on standard error, whichever library it comes from."""

import logging
import sys

import structlog
from structlog.typing import Processor

_UPGRADES = ("Unsupported upgrade request", "No supported WebSocket library")


def configure(level: str) -> None:
    shared: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
    ]
    render = structlog.processors.JSONRenderer()
    structlog.configure(
        processors=[*shared, render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        # Through a handler, which drops a line that can't be written. A full disk must fail no request.
        logger_factory=lambda *_: _own_logger(),
        cache_logger_on_first_use=True,
    )
    foreign = logging.StreamHandler(sys.stderr)
    foreign.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processor=render, foreign_pre_chain=[*shared, structlog.stdlib.add_logger_name]
        )
    )
    logging.basicConfig(handlers=[foreign], level=max(logging.WARNING, logging.getLevelName(level.upper())), force=True)
    # Java's client offers HTTP/2 with every request, and declining it is no cause for a warning.
    logging.getLogger("uvicorn.error").addFilter(lambda record: not str(record.msg).startswith(_UPGRADES))
    logging.captureWarnings(capture=True)


def adopt_library_logs() -> None:
    """These set up handlers of their own as they are imported."""
    for name in ("transformers", "huggingface_hub"):
        library = logging.getLogger(name)
        library.handlers.clear()
        library.propagate = True


def _own_logger() -> logging.Logger:
    log = logging.getLogger("maskloop.daemon")
    if not log.handlers:
        log.addHandler(logging.StreamHandler(sys.stderr))
        log.setLevel(logging.DEBUG)
        log.propagate = False
    return log
