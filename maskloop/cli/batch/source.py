"""The input file, as numbered lines of bounded size."""

import codecs
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from maskloop import limits
from maskloop.errors import ArgumentError, UnavailableError


class Source:
    def __init__(self, name: str) -> None:
        self.name = "standard input" if name == "-" else name
        try:
            self._file = os.fdopen(os.dup(0), "rb") if name == "-" else Path(name).expanduser().open("rb")
        except OSError as error:
            raise ArgumentError(f"can't read {self.name}: {error.strerror}") from None
        self._status = os.fstat(self._file.fileno())
        self.is_file = stat.S_ISREG(self._status.st_mode)
        """So it can be read again, as a pipe can't."""
        self._start = self._file.tell() if self.is_file else 0

    def check_differs(self, output: str) -> None:
        with suppress(OSError):
            if os.path.samestat(self._status, Path(output).expanduser().stat()):
                raise ArgumentError(f"{output} is the input file; name another for the output")

    def lines(self) -> Iterator[tuple[int, bytes]]:
        """All but the blank ones, without their ends. One past the limit is cut short, but is still past it."""
        try:
            if self.is_file:
                self._file.seek(self._start)
            for number, data in enumerate(iter(self._piece, b""), 1):
                rest = data
                while rest and not rest.endswith(b"\n"):
                    rest = self._piece() if len(rest) > limits.BATCH_LINE_BYTES else b""
                # Files that were joined have a byte order mark at each seam.
                data = data.removeprefix(codecs.BOM_UTF8).removesuffix(b"\n").removesuffix(b"\r")
                if data.strip() or len(data) > limits.BATCH_LINE_BYTES:
                    yield number, data
        except OSError as error:
            raise UnavailableError(f"can't read {self.name}: {error.strerror}") from None

    def close(self) -> None:
        if self.is_file:  # Closing a pipe would wait for a thread that may be reading it.
            self._file.close()

    def _piece(self) -> bytes:
        return self._file.readline(len(codecs.BOM_UTF8) + limits.BATCH_LINE_BYTES + len(b"\r\n"))
