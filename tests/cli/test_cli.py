import io
import json
import subprocess
import sys

import pytest

SCHEMA = {"type": "object", "properties": {"é": {"const": 1}}, "required": ["é"]}


def test_the_command_prints_the_answer_alone(folder, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    command = [sys.executable, "-m", "maskloop", "run", "--model", folder, "--schema", "schema.json", "-"]
    done = subprocess.run(command, input=b"go", capture_output=True, cwd=tmp_path, check=True)
    assert done.stdout.decode() == '{"é": 1}\n'
    assert done.stderr.startswith(b"Loading")


@pytest.mark.parametrize(
    ("arguments", "answers"),
    [
        (["--regex", "a1"], ["a1\n"]),
        (["--choice", 'yes, "no, thanks"'], ["yes\n", "no, thanks\n"]),
        (["--gbnf", "g.gbnf"], ["ab\n"]),
        (["--lark", "g.lark"], ["ab\n"]),
        (["--schema", "s.json"], ['{"é": 1}\n']),
    ],
)
def test_each_shape_works_from_a_file_saved_on_windows(run, tmp_path, arguments, answers):
    files = {
        "g.gbnf": '# note\nroot ::= "a" b\nb ::= "b"\n',
        "g.lark": '// note\nstart: "a" b\nb: "b"\n',
        "s.json": json.dumps(SCHEMA, indent=2, ensure_ascii=False),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    status, out, _ = run(*arguments, "go")
    assert (status, out in answers) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "content", "reason"),
    [
        (["--schema", "missing.json", "go"], b"", "can't read missing.json: No such file"),
        (["--schema", "file", "go"], b'{\n"type": }', "file: the schema is not valid JSON: Expecting value: line 2"),
        (["--schema", "file", "go"], '{"title": "é"}'.encode("cp1252"), "not valid UTF-8"),
        (["--schema", "file", "go"], b'{"enum": []}', "no value can match"),
        (["--schema", "file", "go"], b" " * 2**20 + b"{}", "limit of 1 MiB"),
        (["--gbnf", "file", "go"], b'root ::= root "x"', "matches nothing"),
        (["--model", "./no/such/model", "go"], b"", "is not a folder, nor a hub name"),
        (["--json", "--regex", "a", "go"], b"", "not allowed with"),
        (["--max-tokens", "0", "go"], b"", "max_tokens can't be 0"),
        (["x" * 600], b"", "context of 512"),
        (["-"], b"\n", "the prompt is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_exits_with_2_and_one_message(run, tmp_path, monkeypatch, arguments, content, reason):
    (tmp_path / "file").write_bytes(content)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    status, out, err = run(*arguments)
    (message,) = [line for line in err.splitlines() if not line.startswith("Load")]
    assert (status, out) == (2, "")
    assert reason in message


def test_a_constrained_answer_that_is_cut_off_is_a_failure(run):
    status, out, err = run("--regex", "1234", "--max-tokens", "2", "go")
    assert (status, out) == (1, "12\n")
    assert "cut off after 2 tokens" in err


def test_check_reports_each_rule_with_no_model(run, tmp_path):
    tags = {"type": "array", "uniqueItems": True, "maxitems": 3}
    wrapped = {"name": "x", "schema": {"type": "object", "properties": {"\x1b\n": tags}}}
    (tmp_path / "s.json").write_text(json.dumps(wrapped, indent=2), encoding="utf-16", newline="\r\n")
    status, out, err = run("s.json", command=["check"])
    enforced, heading, rule, time, warning, *_ = out.splitlines()
    assert (status, err, enforced) == (0, "", "Enforced by masks: properties, type (2)")
    assert (heading, rule) == ("Checked after the answer:", "  uniqueItems at /properties/\\u001b\\n/uniqueItems")
    assert time.startswith("Compile time: ")
    assert warning.endswith('"maxitems" is no keyword, so it is ignored; did you mean "maxItems"?')


def test_check_reads_a_grammar_by_its_suffix_and_refuses_with_2(run, tmp_path, folder):
    (tmp_path / "g.gbnf").write_text('root ::= "a" <[97]>')
    status, out, err = run("g.gbnf", command=["check"])
    assert (status, out) == (2, "")
    assert err == "maskloop: g.gbnf: grammar at line 1, column 14: <[97]> names a token, so checking it needs a model\n"
    assert run("g.gbnf", "--model", str(folder), command=["check"])[0] == 0


def test_control_characters_are_spelt_out_on_a_terminal(run, monkeypatch):
    assert run("--choice", "\x1b[2J", "go")[1] == "\x1b[2J\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run("--choice", "\x1b[2J", "go")[1] == "\\u001b[2J\n"
