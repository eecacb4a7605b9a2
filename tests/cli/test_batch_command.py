import asyncio
import errno
import json
import os
import signal
import subprocess
import sys
import threading

import pytest

import maskloop
from maskloop import limits
from maskloop.cli.batch import records
from maskloop.runtime.bulk import BulkRunner
from maskloop.types import ToolCall
from tests.support.batches import SEATS, asks, jsonl, result, saved
from tests.support.processes import MASKLOOP

SCHEMA = {"type": "object", "properties": {"é": {"const": 1}}, "required": ["é"]}

STORED_INPUT = """\
{"id": "a", "prompt": "Olá", "schema": {"type": "object", "properties": {"b": {}, "a": {}}}, "expected": 1}
{"id": 2, "messages": [{"role": "user", "content": "hi"}], "temperature": 0.5, "max_tokens": 1}
{"prompt": oops
"""
STORED_FLAGS = ("--choice", "yes,no", "--system", "Be brief.", "--stop", "x")
STORED_OUTPUT = """\
{"line": 3, "digest": "d6b774c802f2b0ff069ee881", "id": null, "error": {"type": "ValueError", "message": "not JSON"}}
{"line": 2, "digest": "1d323e9bbc9920098efdb8f1", "id": 2, "text": "y", "finish_reason": "length", "usage": {}}
{"line": 1, "digest": "48844b1018d1c2e55d3ad661", "id": "a", "text": "{}", "value": {}, "finish_reason": "stop"}
"""


def test_each_line_gets_its_answer_or_its_error(batch, out, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(SCHEMA))
    digits = "0.12345678901234567890123"
    rows = [
        {"id": 1, "prompt": "go", "expected": "anything", "regex": None},
        {"id": "1", "messages": [{"role": "user", "content": "go"}], "choice": ["yes"], "logprobs": 1},
        b"  ",
        b'{"id": "torn", "prompt": ',
        {"prompt": "go", "regex": "1234", "max_tokens": 2},
        {"id": 1, "prompt": "go", "schema": {"enum": []}},
        {"id": "long", "prompt": "x" * 600},
        {"id": "late", "prompt": "go", "timeout": 0},
        {"id": "é\ud800\u2028", "prompt": "go", "regex": digits.replace(".", r"\.")},
    ]
    status, err = batch(b"\xef\xbb\xbf" + jsonl(rows).replace(b"\n", b"\r\n")[:-2], "--schema", "s.json")
    first, second, torn, cut, empty, long, late, odd = written = saved(out)
    assert [record["line"] for record in written] == [1, 2, 4, 5, 6, 7, 8, 9]
    assert [record["id"] for record in written] == [1, "1", None, None, 1, "long", "late", "é\ud800\u2028"]
    assert (first["text"], first["value"], first["finish_reason"]) == ('{"é": 1}', {"é": 1}, "stop")
    assert (second["value"], odd["value"]) == ("yes", digits)
    assert "".join(entry["text"] for entry in second["logprobs"]) == "yes"
    assert (cut["text"], cut["finish_reason"], cut["usage"]["completion_tokens"]) == ("12", "length", 2)
    assert "value" not in cut
    kinds = [record["error"]["type"] for record in (torn, empty, long, late)]
    assert kinds == ["ValueError", "ConstraintError", "ContextError", "TimeoutError"]
    assert status == 1
    assert "line 4: the line is not valid JSON" in err
    assert err.count('"expected"') == 1
    assert err.endswith("out.jsonl: 3 finished, 1 cut off, 4 failed.\n")


def test_a_killed_run_is_resumed_with_no_line_lost_or_doubled(batch, out, folder, tmp_path):
    rows = [*asks(*range(40)), b"oops", *asks(*range(40, 80))]
    command = [*MASKLOOP, "batch", "--model", folder, "--max-tokens", "4", "-", out]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            # The pipe stays open, so the run can't end, and it reaches line 41 only once earlier ones have ended.
            process.stdin.write(jsonl(rows[:70]))
            process.stdin.flush()
            assert any(line.startswith(b"line 41:") for line in process.stderr)
            status, err = batch(rows)
            assert (status, "another run is writing" in err) == (2, True)
        finally:
            process.kill()
    before = out.read_bytes().rpartition(b"\n")[0]
    assert 8 <= before.count(b"\n") < 70
    assert batch(rows, "--max-tokens", "4")[0] == 1
    assert out.read_bytes().startswith(before)
    assert [record["id"] for record in saved(out)] == [*range(40), None, *range(40, 80)]


def test_ctrl_c_says_how_to_resume_and_keeps_the_records(out):
    command = [*MASKLOOP, "batch", "--model", "unused", "-", out]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(b"oops\n")
        process.stdin.flush()
        assert process.stderr.readline().startswith(b"line 1:")
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode == -signal.SIGINT
    assert len(saved(out)) == 1


def test_a_run_resumes_from_a_file_cut_at_any_byte(batch, echo, out, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    batch([b"{", {"prompt": "é"}])
    whole = out.read_bytes()
    for size in range(len(whole) + 1):
        out.write_bytes(whole[:size])
        assert batch()[0] == 1
        assert out.read_bytes() == whole


def test_zeros_left_by_a_power_cut_are_removed(batch, echo, out):
    batch(asks(1, 2))
    whole = out.read_bytes()
    out.write_bytes(whole[: whole.index(b"\n") + 9] + bytes(50))
    assert (batch()[0], out.read_bytes()) == (0, whole)


def test_a_file_from_the_first_release_is_resumed_without_the_model(batch, echo, out):
    out.write_text(STORED_OUTPUT)
    status, err = batch(STORED_INPUT.encode(), *STORED_FLAGS, "--context", "64")
    assert (status, echo.opened, out.read_text()) == (1, 0, STORED_OUTPUT)
    assert "1 finished, 1 cut off, 1 failed" in err


def test_moved_added_and_mended_lines_cost_only_the_new_work(batch, echo, out):
    same = {"prompt": "same"}
    batch([*asks(1, 2), b"{oops", same, same])
    out.chmod(0o640)
    echo.asked.clear()
    assert batch([same, b"", {"prompt": "p2", "note": "new", "id": 2}, *asks(3, 1), same, same])[0] == 0
    assert sorted(echo.asked) == ["p3", "same"]
    texts = {record["line"]: record["text"] for record in saved(out)}
    assert (texts, len(saved(out))) == ({1: "same", 3: "p2", 4: "p3", 5: "p1", 6: "same", 7: "same"}, 6)
    assert out.stat().st_mode & 0o777 == 0o640
    assert sorted(path.name for path in out.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_records_that_another_tool_has_rewritten_still_serve(batch, echo, out):
    batch(asks(1, 2))
    compact = [json.dumps(record, sort_keys=True, separators=(",", ":")) for record in saved(out)]
    out.write_text("\r\n\r\n".join(compact), encoding="utf-8-sig")
    assert (batch(asks(2, 1))[0], echo.opened) == (0, 1)
    assert [record["id"] for record in saved(out)] == [2, 1]


@pytest.mark.parametrize(
    ("rows", "flags"),
    [([{"id": 1, "prompt": "other"}, *asks(2)], []), (asks(2), []), (asks("1", 2), []), (asks(1, 2), ["--seed", "1"])],
    ids=["edited", "removed", "id", "flags"],
)
def test_answers_to_other_requests_are_deleted_only_when_asked(batch, echo, out, rows, flags):
    batch(asks(1, 2))
    before = out.read_bytes()
    status, err = batch(rows, *flags)
    assert (status, out.read_bytes(), echo.opened) == (2, before, 1)
    assert "line 1 (id 1)" in err
    assert batch(rows, *flags, "--prune")[0] == 0
    assert [(record["id"], record["text"]) for record in saved(out)] == [(row["id"], row["prompt"]) for row in rows]


def test_errors_and_cut_answers_are_redone_only_when_asked(batch, echo, out):
    async def answer(prompt, options):
        if "max_tokens" in options or prompt == "p1":
            return result(prompt)
        if prompt == "p2":
            raise maskloop.AnswerError("wrong", "[1, 1]")
        return result("p", "length")

    echo.answer = answer
    assert batch(asks(1, 2, 3))[0] == 1
    assert saved(out)[1]["error"] == {"type": "AnswerError", "message": "wrong", "text": "[1, 1]"}
    for retry, status, asked in [([], 1, []), (["--retry", "errors"], 0, ["p2"]), (["--retry", "cut"], 0, ["p3"])]:
        echo.asked.clear()
        assert (batch(None, "--max-tokens", "9", *retry)[0], echo.asked, len(saved(out))) == (status, asked, 3)


@pytest.mark.parametrize("closed", [["p7"], [f"p{number}" for number in range(7, 200)]], ids=["one", "all"])
def test_a_line_that_the_runtime_could_not_serve_is_left_for_the_next_run(batch, echo, out, closed):
    async def answer(prompt, _):
        if prompt in closed:
            raise maskloop.UnavailableError("the runtime is closed")
        return result(prompt)

    echo.answer = answer
    status, err = batch(asks(*range(200)))
    assert (status, len(saved(out))) == (3, 200 - len(closed))
    assert len(echo.asked) < 100 or len(closed) == 1
    assert err.endswith("the runtime is closed; run the same command again to resume\n")
    del echo.answer
    assert (batch()[0], [record["id"] for record in saved(out)]) == (0, list(range(200)))


def test_a_full_disk_stops_the_run_and_leaves_whole_records(batch, echo, out, monkeypatch):
    def write(file, data, write=os.write):
        if (room := 1000 - os.fstat(file).st_size) <= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(file, data[:room])

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write)
        status, err = batch(asks(*range(20)))
    assert (status, "can't write out.jsonl: No space left" in err) == (3, True)
    assert 0 < len(saved(out)) < 20
    assert (batch()[0], [record["id"] for record in saved(out)]) == (0, list(range(20)))


@pytest.mark.parametrize(("flags", "window"), [([], 2 * SEATS), (["--timeout", "9"], SEATS)])
def test_the_batch_stays_full_around_a_slow_line(batch, echo, out, flags, window):
    waiting, most = [], 0

    async def answer(prompt, _):
        """The first line waits for the last. Any other ends only when the window is full."""
        nonlocal most
        waiting.append(turn := asyncio.Event())
        most = max(most, len(waiting))
        if prompt == "p99":
            for event in reversed(waiting):
                event.set()
        elif len(waiting) == window:
            waiting[1].set()
        await turn.wait()
        waiting.remove(turn)
        return result(prompt)

    echo.answer = answer
    assert (batch(asks(*range(100)), *flags)[0], most) == (0, window)
    assert json.loads(out.read_text().splitlines()[-1])["id"] == 0


def test_a_pipe_is_answered_as_it_comes_and_can_be_resumed(batch, echo, out, tmp_path):
    batch([*asks(1), b"oops"])
    (source := tmp_path / "in.jsonl").unlink()
    os.mkfifo(source)
    answered = threading.Event()

    async def answer(prompt, _):
        answered.set()
        return result(prompt)

    def feed():
        with source.open("wb", buffering=0) as pipe:
            pipe.write(jsonl(asks(2)))
            if answered.wait(60):
                pipe.write(jsonl(asks(1, 3)))

    echo.answer = answer
    threading.Thread(target=feed, daemon=True).start()
    assert (batch()[0], echo.asked) == (0, ["p1", "p2", "p3"])
    assert [(record["line"], record["id"]) for record in saved(out)] == [(1, 2), (2, 1), (3, 3)]


def test_a_lines_own_options_and_constraint_replace_the_flags(batch, echo, out):
    given = {}

    async def answer(prompt, options):
        given[prompt] = options
        return result("1")

    echo.answer = answer
    rows = [{"prompt": "a", "seed": None, "json": False}, {"prompt": "b", "seed": 2, "json": True, "n": 3, "top_k": 1}]
    assert batch(rows, "--regex", "1", "--seed", "1", "--top-p", "0.5", "--ignore", "n", "--ignore", "top_k")[0] == 0
    assert given["a"] == {"output": maskloop.Regex("1"), "seed": 1, "top_p": 0.5}
    assert given["b"] == {"output": maskloop.Json(), "seed": 2, "top_p": 0.5}
    assert [record["value"] for record in saved(out)] == ["1", 1]


def test_ordinary_columns_are_ignored(batch, echo, folder):
    columns = ["expected", "label", "uid", "idx", "schema_id", "prompt_id", "topic", "output", "format", "tokens"]
    assert batch([{"prompt": "go", "model": str(folder)} | dict.fromkeys(columns, "x")])[0] == 0


BAD_LINES = [
    (b"[1]", "not a JSON object"),
    (b'{"prompt": "a"} {"prompt": "b"}', "Extra data at column 17"),
    ('{"prompt": "é"}'.encode("cp1252"), "not valid UTF-8 at byte 13"),
    (b'{"prompt": "a", "prompt": "b"}', '"prompt" two values'),
    (b'{"id": NaN, "prompt": "a"}', "can't be nan"),
    (b'{"id": ' + b"1" * 5000 + b"}", "too many digits"),
    (b"[" * 100_000, "nested too deeply"),
    (b'{"prompt": "' + b"x" * 400_000 + b'"}', "longer than the limit"),
    ({"question": "a"}, 'neither "prompt" nor "messages"'),
    ({"prompt": "a", "messages": []}, 'both "prompt" and "messages"'),
    ({"prompt": 5}, "must be a string"),
    ({"prompt": " "}, "is empty"),
    ({"messages": "[]"}, "must be a list"),
    ({"prompt": "a", "regex": "a", "json": True}, 'both "regex" and "json"'),
    ({"prompt": "a", "json": {"type": "string"}}, 'goes in "schema"'),
    ({"prompt": "a", "choice": {"a": 1}}, "must be a list"),
    ({"prompt": "a", "max_tokens": 0}, "max_tokens can't be 0"),
    ({"prompt": "a", "seed": "a column of text"}, "name it with --ignore"),
    ({"prompt": "a", "max_token": 1}, 'use "max_tokens", or add --ignore max_token'),
    ({"prompt": "a", "topP": 1}, 'use "top_p"'),
    ({"prompt": "a", "ID": 1}, 'use "id"'),
    ({"prompt": "a", "response_format": {}}, 'use "schema"'),
    ({"prompt": "a", "output": {"type": "string"}}, 'use "schema"'),
    ({"prompt": "a", "model": "other"}, "one model"),
]


def test_each_malformed_line_is_reported_by_number_with_no_model(batch, echo, out, monkeypatch):
    monkeypatch.setattr(limits, "BATCH_LINE_BYTES", 100_000)
    status, err = batch([line for line, _ in BAD_LINES])
    assert (status, echo.opened) == (1, 0)
    for number, (record, (_, reason)) in enumerate(zip(saved(out), BAD_LINES, strict=True), 1):
        assert (record["line"], record["error"]["type"]) == (number, "ValueError")
        assert reason in record["error"]["message"]
        assert f"line {number}: {record['error']['message']}" in err
    before = out.read_bytes()
    assert (batch()[0], out.read_bytes()) == (1, before)


@pytest.mark.parametrize("content", [b"hello", b"a,b\n1,2\n", jsonl(asks(1)), jsonl(asks(1))[:-1], bytes(9), b"{}"])
def test_an_output_file_of_another_kind_is_left_alone(batch, echo, out, content):
    out.write_bytes(content)
    status, err = batch(asks(1), "--prune")
    assert (status, out.read_bytes(), echo.opened) == (2, content, 0)
    assert "line 1 of out.jsonl is not a record" in err


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["missing.jsonl", "out.jsonl"], "can't read missing.jsonl: No such file"),
        ([".", "out.jsonl"], "can't read .: Is a directory"),
        (["in.jsonl", "link.jsonl"], "link.jsonl is the input file"),
        (["in.jsonl", "no/out.jsonl"], "can't write no/out.jsonl: No such file"),
        (["in.jsonl", "-"], "must be an ordinary file"),
        (["in.jsonl", "."], "must be an ordinary file"),
        (["table.txt", "out.jsonl"], "it is not JSONL; line 1: the line is not valid JSON"),
        (["--schema", "table.txt", "in.jsonl", "out.jsonl"], "table.txt: the schema is not valid JSON"),
        (["--temperature", "-1", "in.jsonl", "out.jsonl"], "temperature can't be -1"),
        (["--raw", "--system", "a", "in.jsonl", "out.jsonl"], "can't go with --system"),
        (["--memory", "lots", "in.jsonl", "out.jsonl"], "lots"),
        (["in.jsonl", "out.jsonl"], "is not a folder, nor a hub name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_exits_with_2_and_one_message_before_the_model_loads(run, tmp_path, out, arguments, reason):
    (tmp_path / "in.jsonl").write_bytes(jsonl(asks(1)))
    (tmp_path / "link.jsonl").symlink_to("in.jsonl")
    (tmp_path / "table.txt").write_text("id,prompt\n1,go\n")
    status, _, err = run(*arguments, command=("batch", "--model", "./no/such/model"))
    (message,) = [line for line in err.splitlines() if not line.endswith("to go.")]
    assert (status, out.exists(), (tmp_path / "in.jsonl").read_bytes()) == (2, False, jsonl(asks(1)))
    assert reason in message


def test_a_grammar_that_would_fail_every_line_is_refused(batch, out, tmp_path):
    (tmp_path / "g.lark").write_text("start: missing")
    status, err = batch(asks(1), "--lark", "g.lark")
    assert (status, out.exists(), "maskloop: g.lark: " in err) == (2, False, True)


def test_an_empty_input_gives_an_empty_output(batch, echo, out):
    assert (batch(b"\xef\xbb\xbf\r\n")[0], out.read_bytes(), echo.opened) == (0, b"", 0)


def test_progress_is_a_bar_on_a_terminal_and_plain_lines_in_a_log(batch, echo, out, monkeypatch):
    rows = [*asks(1, 2), {"id": "\x1b[2J", "prompt": "a", "\x1b[2J": 1, "seed": "\x1b[2J"}]
    monkeypatch.setattr(limits, "BATCH_REPORT_SECONDS", 0)
    log = batch(rows)[1]
    out.unlink()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    terminal = batch()[1]
    assert ("2/3" in log, "\r" in log, "3/3" in terminal, "\r" in terminal) == (True, False, True, True)
    assert "\x1b" not in log + terminal


def test_a_record_holds_thinking_tool_calls_and_every_digit():
    head = records.head(1, "0" * records.DIGEST_LENGTH, "a")
    called = result("", "tool_calls", thinking="hm", tool_calls=(ToolCall("f", {"x": 1}, "call_1"),))
    record = json.loads(records.of_result(head, called, "m", is_json=True))
    assert (record["thinking"], "value" in record) == ("hm", False)
    assert record["tool_calls"] == [{"id": "call_1", "name": "f", "arguments": {"x": 1}}]
    data = records.of_result(head, result("[\n0.12345678901234567890123, 1e999]"), "m", is_json=True)
    assert b'"value": [ 0.12345678901234567890123, 1e999], ' in records.renumbered(data, 2)


def test_a_call_that_is_cut_off_is_no_answer_and_an_id_too_deep_to_write_fails_its_line_alone(batch, out):
    call = {"prompt": "go", "tools": [{"name": "f"}], "tool_choice": "f"}
    assert batch([call | {"max_tokens": 3}])[0] == 1
    out.unlink()
    assert batch([call, b'{"prompt": "go", "id": ' + b"[" * 900 + b"]" * 900 + b"}"])[0] == 1
    called, refused = saved(out)
    assert [(each["name"], each["arguments"]) for each in called["tool_calls"]] == [("f", {})]
    assert '"id"' in refused["error"]["message"]


def test_the_backend_reaches_the_runtime_and_changes_no_digest(batch, echo, out):
    assert batch(asks(1))[0] == 0
    assert batch(asks(1, 2), "--backend", "mlx")[0] == 0
    assert (echo.asked, echo.settings["backend"], len(saved(out))) == (["p1", "p2"], "mlx", 2)


def test_a_line_counts_against_the_read_ahead_by_its_bytes(batch, echo, monkeypatch):
    items, start = [], BulkRunner._start
    monkeypatch.setattr(BulkRunner, "_start", lambda runner, item: items.append(item) or start(runner, item))
    rows = [{"prompt": "x" * size} for size in (1, 1000)]
    assert batch(rows)[0] == 0
    assert [item.nbytes for item in items] == [len(json.dumps(row)) for row in rows]
