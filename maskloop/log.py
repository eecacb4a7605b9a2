"""Logging that leaves the host's configuration alone."""

import logging
from typing import cast

import structlog
from structlog.typing import FilteringBoundLogger


def logger() -> FilteringBoundLogger:
    """The host's structlog if it has configured one, or else the standard `maskloop` logger. By default structlog
    prints to standard output, which belongs to the host."""
    if structlog.is_configured():
        return cast(FilteringBoundLogger, structlog.get_logger("maskloop"))
    log = structlog.wrap_logger(
        logging.getLogger("maskloop"),
        processors=[
            structlog.stdlib.filter_by_level,
            structlog.processors.format_exc_info,
            structlog.processors.LogfmtRenderer(key_order=["event"]),
        ],
    )
    return cast(FilteringBoundLogger, log)
