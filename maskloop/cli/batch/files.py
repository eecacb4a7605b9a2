"""A batch's input file and its output file."""

import codecs
import fcntl
import io
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO, Self, TextIO

from maskloop import limits
from maskloop.cli.batch import records
from maskloop.cli.batch.records import SavedRecord
from maskloop.cli.text import say
from maskloop.errors import ArgumentError, UnavailableError

DROP = 0
"""Given in place of a line's number, this deletes the record."""

_FOR_APPENDING = os.O_RDWR | os.O_CREAT | os.O_APPEND


def has_file(name: str) -> bool:
    """A name that can't be looked up counts as none. Opening it reports why."""
    with suppress(OSError, RuntimeError, ValueError):
        return Path(name).expanduser().exists()
    return False


class InputFile:
    def __init__(self, name: str, encoding: str | None) -> None:
        self.name = "standard input" if name == "-" else name
        self.folder = Path() if name == "-" else Path(name).expanduser().parent
        self._encoding = encoding
        try:
            self.file: BinaryIO = os.fdopen(os.dup(0), "rb") if name == "-" else Path(name).expanduser().open("rb")
        except OSError as error:
            raise ArgumentError(f"can't read {self.name}: {error.strerror}") from None
        self._status = os.fstat(self.file.fileno())
        self.is_file = stat.S_ISREG(self._status.st_mode)
        """Whether the input can be read again, which a pipe can't."""
        self._start = self.file.tell() if self.is_file else 0

    def check_differs(self, output: str) -> None:
        with suppress(OSError):
            if os.path.samestat(self._status, Path(output).expanduser().stat()):
                raise ArgumentError(f"{output} is the input file; name another for the output")

    def spool(self) -> None:
        """Copies a pipe to a file that has no name, so that it can be read again."""
        if not self.is_file:
            try:
                with self.file as pipe:
                    self.file = tempfile.TemporaryFile()  # noqa: SIM115  # `close` closes it.
                    self.is_file = True
                    shutil.copyfileobj(pipe, self.file)
                    self.file.flush()
            except OSError as error:
                raise UnavailableError(f"can't copy {self.name} to a temporary file: {error.strerror}") from None

    @cached_property
    def head(self) -> bytes:
        """The first bytes of a file."""
        with _disk("read", self.name):
            return os.pread(self.file.fileno(), limits.TABLE_SAMPLE_BYTES, self._start)

    @property
    def encoding(self) -> str:
        return self._encoding or json.detect_encoding(self.head)

    @property
    def is_utf8(self) -> bool:
        """A pipe's start can't be read twice, so a pipe is UTF-8 unless another encoding is named."""
        return (self.encoding if self.is_file else self._encoding or "utf-8") in ("utf-8", "utf-8-sig")

    @contextmanager
    def text(self, newline: str = "") -> Iterator[TextIO]:
        """A file's text from its start, with its line ends as they are. Raises `ArgumentError` for other bytes."""
        with _disk("read", self.name), os.fdopen(os.dup(self.file.fileno()), "rb") as file:
            file.seek(self._start)
            try:
                yield io.TextIOWrapper(file, self.encoding, newline=newline)
            except UnicodeError as error:
                near = self.head[:20]
                if isinstance(error, UnicodeDecodeError):
                    near = error.object[max(0, error.start - 30) : error.end + 10]
                raise ArgumentError(
                    f"{self.name} is not valid {self.encoding.upper().removesuffix('-SIG')} near {repr(near)[1:]}; "
                    "save it as UTF-8, or name its encoding, as in --encoding cp1252 for Excel's plain CSV"
                ) from None

    def lines(self) -> Iterator[tuple[int, bytes]]:
        """The numbered lines that aren't blank, in UTF-8. If the file is in that, a bad byte spoils only its line."""
        if not self.is_utf8:
            with self.text(newline="\n") as file:
                yield from _lines(lambda size: file.readline(size).encode())
            return
        with _disk("read", self.name):
            if self.is_file:
                self.file.seek(self._start)
            yield from _lines(self.file.readline)

    def close(self) -> None:
        if self.is_file:  # Closing a pipe would wait for a thread that may be reading it.
            self.file.close()


def _lines(readline: Callable[[int], bytes]) -> Iterator[tuple[int, bytes]]:
    """Lines lose their ends. An overlong one is cut, but stays overlong."""
    piece = partial(readline, len(codecs.BOM_UTF8) + limits.BATCH_LINE_BYTES + len(b"\r\n"))
    for number, data in enumerate(iter(piece, b""), 1):
        rest = data
        while rest and not rest.endswith(b"\n"):
            rest = piece() if len(rest) > limits.BATCH_LINE_BYTES else b""
        # Files that were joined have a byte order mark at each seam.
        data = data.removeprefix(codecs.BOM_UTF8).removesuffix(b"\n").removesuffix(b"\r")
        if data.strip() or len(data) > limits.BATCH_LINE_BYTES:
            yield number, data


class OutputFile:
    """The output has one writer, and a kill at any moment leaves whole records and at most one torn one. Records are
    appended, unbuffered; any other change is made in a copy, which then takes the file's name. Raises `ArgumentError`
    for a file that is not ours to write, and `UnavailableError` if the disk fails."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._torn_bytes = 0
        try:
            given = Path(name).expanduser()
            self.is_new = not given.exists()
            if name == "-" or not (self.is_new or given.is_file()):
                raise ArgumentError(f"the output must be an ordinary file, so that a run can resume; {name} is not")
            self._path = Path(os.path.realpath(given))
            self._copy = self._path.with_name(f".{self._path.name}.maskloop-copy")
            self._file = self._open()
        except OSError as error:
            raise ArgumentError(f"can't write {name}: {error.strerror}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            with _disk("write", self.name):
                if failure is None:
                    os.fsync(self._file)
                elif self.is_new and not os.fstat(self._file).st_size:
                    self._path.unlink(missing_ok=True)
        finally:
            os.close(self._file)

    def records(self) -> Iterator[tuple[int, SavedRecord]]:
        """Each record, after its offset."""
        return ((start, record) for start, record, _ in self._read())

    def record_at(self, start: int) -> bytes:
        with _disk("write", self.name), os.fdopen(self._file, "rb", closefd=False) as file:
            file.seek(start)
            return file.readline()

    def mend(self) -> None:
        """Makes the file end with a whole line. Call it after reading all the records, and before appending."""
        with _disk("write", self.name):
            size = os.fstat(self._file).st_size - self._torn_bytes
            if self._torn_bytes:
                os.ftruncate(self._file, size)
                self._torn_bytes = 0
            if size and os.pread(self._file, 1, size - 1) != b"\n":
                self.append(b"\n")

    def append(self, data: bytes) -> None:
        with _disk("write", self.name):
            size = os.fstat(self._file).st_size
            try:
                while data:
                    data = data[os.write(self._file, data) :]
            except OSError:
                os.ftruncate(self._file, size)  # Otherwise the next record would follow half of this one.
                raise

    def rewrite(self, numbers: Iterator[int]) -> None:
        """Gives the first records these line numbers, or drops them. The rest stay as they are."""
        with _disk("write", self.name):
            self._copy.unlink(missing_ok=True)
            copy = os.open(self._copy, _FOR_APPENDING | os.O_EXCL, 0o600)
            try:
                with suppress(OSError):  # A file system with no locks was reported when the file was opened.
                    fcntl.flock(copy, fcntl.LOCK_EX)
                with os.fdopen(copy, "ab", closefd=False) as out:
                    for _, record, data in self._read():
                        number = next(numbers, record.line)
                        if number != DROP:
                            out.write(data if number == record.line else records.renumbered(data, number))
                os.fchmod(copy, stat.S_IMODE(os.fstat(self._file).st_mode))
                os.fsync(copy)
                self._copy.replace(self._path)
                self._file, copy = copy, self._file
            except BaseException:
                self._copy.unlink(missing_ok=True)
                raise
            finally:
                os.close(copy)

    def _open(self) -> int:
        while True:
            file = os.open(self._path, _FOR_APPENDING, 0o666)
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(file)
                raise ArgumentError(f"another run is writing {self.name}; wait for it, or name another file") from None
            except OSError as error:
                say(f"Warning: {self.name} can't be locked ({error.strerror}), so start no other run on it.")
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file), self._path.stat()):
                    return file
            os.close(file)  # The run that held the lock replaced the file.

    def _read(self) -> Iterator[tuple[int, SavedRecord, bytes]]:
        with _disk("write", self.name), os.fdopen(self._file, "rb", closefd=False) as file:
            file.seek(0)
            has_records, start = False, 0
            for number, data in enumerate(iter(lambda: file.readline(limits.BATCH_LINE_BYTES), b""), 1):
                if not data.endswith(b"\n") and (has_records or records.could_open_one(data)):
                    data += file.readline()  # A record has no limit, but another kind of file is not read whole.
                if record := records.read(data):
                    has_records = True
                    yield start, record, data
                # After a power cut, some file systems show the bytes that never reached the disk as zeros.
                elif not data.endswith(b"\n") and records.could_open_one(data.rstrip(b"\0") if has_records else data):
                    self._torn_bytes = len(data)
                elif data.strip():
                    raise ArgumentError(
                        f"line {number} of {self.name} is not a record of maskloop batch, so the file is left as it "
                        "is; name another output file" + ", or delete that line" * has_records
                    )
                start += len(data)


@contextmanager
def _disk(verb: str, name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(f"can't {verb} {name}: {error.strerror}") from None
