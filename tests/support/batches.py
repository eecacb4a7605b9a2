"""Runs `maskloop batch` in the test's process, and reads what it wrote."""

import asyncio
import csv
import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

import maskloop
from maskloop.process.threads import Owner
from maskloop.runtime import report
from maskloop.types import Usage

SEATS = 12
USAGE = Usage(prompt_tokens=1, completion_tokens=1, cached_tokens=0, forward_passes=1)


def result(text, finish_reason="stop", logprobs=None, **more):
    return maskloop.Result(text=text, finish_reason=finish_reason, usage=USAGE, logprobs=logprobs, value=text, **more)


def asks(*ids):
    return [{"id": id_, "prompt": f"p{id_}"} for id_ in ids]


def jsonl(rows):
    return b"".join((row if isinstance(row, bytes) else json.dumps(row).encode()) + b"\n" for row in rows)


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def saved(path):
    read = [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]
    return sorted(read, key=lambda record: record["line"])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(run, folder, tmp_path):
    """Runs the command on these rows, or on the last ones. Gives its status and its standard error."""

    def batch(rows=None, *flags):
        if rows is not None:
            (tmp_path / "in.jsonl").write_bytes(rows if isinstance(rows, bytes) else jsonl(rows))
        status, printed, err = run(*flags, "in.jsonl", "out.jsonl", command=("batch", "--model", str(folder)))
        assert printed == ""
        return status, err

    return batch


class Echo:
    """Stands in for the runtime, where a test runs the command many times or must say how a request ends."""

    def __init__(self):
        self.opened = 0
        self.asked = []
        self.options = []
        self.script = {}
        """Results and errors by prompt. Any other prompt is its own answer."""

    @asynccontextmanager
    async def open(self, **settings):
        self.opened += 1
        self.settings, tasks = settings, []
        self._host = SimpleNamespace(seats=SEATS, owner=Owner(), is_open=True)
        self._host.spawn = lambda work: tasks.append(asyncio.create_task(work()))
        yield self

    @asynccontextmanager
    async def stream(self, *_, **__):
        yield

    async def generate(self, prompt, **options):
        self.asked.append(prompt)
        self.options.append(options)
        return await self.answer(prompt, options)

    async def answer(self, prompt, options):
        outcome = self.script.get(str(prompt), result(prompt))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


@pytest.fixture
def echo(monkeypatch):
    echo = Echo()
    monkeypatch.setattr(maskloop.Runtime, "open", echo.open)
    monkeypatch.setattr(report, "precheck", lambda *_, **__: None)
    return echo


def read_csv(path, **dialect):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file, strict=True, **dialect))


def object_of(**properties):
    return {"type": "object", "properties": properties}


@pytest.fixture
def fill(run, echo, folder, tmp_path):
    """Runs the command on this input, or on the last one, with `echo` for the model. Gives what `run` does."""

    def fill(data, *flags, source="in.csv", target="out.csv", template="{text}", schema=None):
        if data is not None:
            (tmp_path / source).write_bytes(data if isinstance(data, bytes) else data.encode())
        if schema is not None:
            (tmp_path / "s.json").write_text(json.dumps(schema))
            flags += ("--schema", "s.json")
        flags += () if template is None else ("--template", template)
        return run(*flags, source, target, command=("batch", "--model", str(folder)))

    return fill
