"""`batch --url` and `extract --url`, on a real daemon. A relay loses requests, or stands for another model."""

import json
import subprocess
import sys
from itertools import chain, repeat
from pathlib import Path

import pytest

from maskloop import limits
from maskloop.engine.model.fingerprint import fingerprint
from tests.support.batches import jsonl, read_csv, saved
from tests.support.daemons import PROSE
from tests.support.relay import Relay, forever, relaying, status, unserved_url

SECRET = "a-secret-word"
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def rows(count):
    return [{"id": number, "prompt": f"{number}: {PROSE}"} for number in range(count)]


@pytest.fixture
def relay(daemon, monkeypatch):
    monkeypatch.setattr(limits, "FIRST_PAUSE_SECONDS", 0.001)
    with relaying(daemon) as server:
        yield server


@pytest.fixture
def remote(run, relay):
    """Runs a batch of these lines through the relay, which first passes on `good` requests and then has `faults`."""

    def remote(lines, *flags, good=0, faults=(), url=relay.url):
        Path("in.jsonl").write_bytes(jsonl(lines))
        relay.faults = chain(repeat(Relay.pass_on, good), faults)
        code, _, errors = run("--url", url, *flags, "in.jsonl", "out.jsonl", command=["batch"])
        return code, errors

    return remote


@pytest.fixture
def other_model(talker):
    return forever(lambda relay: relay.pass_on(lambda reply: reply.replace(fingerprint(talker).encode(), b"other")))


def test_a_job_moves_between_a_server_and_the_same_local_model(remote, run, talker, out):
    assert remote(rows(2), "--model", "tiny")[0] == 0
    Path("in.jsonl").write_bytes(jsonl(rows(4)))
    code, _, errors = run("in.jsonl", "out.jsonl", command=["batch", "--model", str(talker)])
    assert (code, "2 done, 2 to go" in errors) == (0, True)
    code, errors = remote(rows(5))
    assert (code, "4 done, 1 to go" in errors) == (0, True)
    assert [(each["text"], each["fingerprint"]) for each in saved(out)] == [("abcd", fingerprint(talker))] * 5


def test_a_resume_against_another_model_is_refused_unless_it_prunes(remote, out, other_model):
    remote(rows(2))
    before = out.read_bytes()
    code, errors = remote(rows(3), faults=other_model)
    assert (code, "2 answer(s) from another model" in errors, out.read_bytes()) == (2, True, before)
    # The server is away for the first comparison, and comes back with the other model.
    code, errors = remote(rows(3), faults=chain([status(429)], other_model))
    assert (code, "2 answer(s) from another model" in errors, out.read_bytes()) == (2, True, before)
    assert remote(rows(3), "--prune", faults=other_model)[0] == 0
    assert [each["fingerprint"] for each in saved(out)] == ["other"] * 3


def test_an_answer_from_a_replica_with_another_model_ends_the_run_and_is_not_saved(remote, out, other_model):
    code, errors = remote(rows(3), good=1, faults=other_model)
    assert (code, "a replica has another model" in errors) == (2, True)
    assert not out.exists() or saved(out) == []


@pytest.mark.parametrize(("patience", "flags"), [(0.05, []), (60, ["--timeout", "0.2"])])
def test_a_lost_server_gives_no_row_an_error_and_the_job_resumes(remote, out, monkeypatch, patience, flags):
    def lose_the_last_two(relay):
        return None if relay.body["messages"][0]["content"][:1] in ("2", "3") else relay.pass_on()

    assert remote(rows(2))[0] == 0
    monkeypatch.setattr(limits, "BULK_PATIENCE_SECONDS", patience)
    code, errors = remote(rows(4), *flags, faults=forever(lose_the_last_two))
    assert (code, "again to resume" in errors, [each["id"] for each in saved(out)]) == (3, True, [0, 1])
    assert remote(rows(4), faults=[status(502), lambda _: None])[0] == 0
    assert [each["text"] for each in saved(out)] == ["abcd"] * 4


def test_a_rows_own_fault_is_its_error(remote, out):
    assert remote([{"prompt": "word " * 3000}, {"prompt": PROSE, "timeout": 1e-6}, *rows(1)])[0] == 1
    assert [each.get("error", {}).get("type") for each in saved(out)] == ["ContextError", "TimeoutError", None]


def test_a_finished_job_needs_no_server_and_nothing_is_pruned_without_one(remote, out):
    remote(rows(2))
    with unserved_url() as url:
        code, errors = remote(rows(2), url=url)
        assert (code, "not compared" in errors, "2 finished" in errors) == (0, True, True)
        assert remote(rows(1), "--prune", url=url)[0] == 3
        code, errors = remote(rows(3), url=url)
    assert (code, "check the URL" in errors, len(saved(out))) == (3, True, 2)


def test_a_wrong_key_is_refused_and_no_secret_is_printed(remote, relay, monkeypatch):
    monkeypatch.setenv("MASKLOOP_API_KEY", SECRET)
    code, errors = remote(rows(1), faults=[status(401, message=f"{SECRET} is wrong")])
    assert (code, "MASKLOOP_API_KEY" in errors, SECRET in errors) == (2, True, False)
    code, errors = remote(rows(1), url=relay.url.replace("//", f"//me:{SECRET}@"))
    assert (code, "password" in errors, SECRET in errors) == (2, True, False)


def test_a_model_that_the_server_lacks_is_refused(remote):
    code, errors = remote(rows(1), "--model", "absent")
    assert (code, "'absent' not found" in errors) == (2, True)


@pytest.mark.parametrize(
    "flag", ["--adapter=a", "--revision=r", "--backend=mlx", "--quantize=8", "--memory=1GiB", "--context=99"]
)
def test_a_flag_for_loading_a_model_is_refused(remote, relay, flag):
    code, errors = remote(rows(1), flag)
    assert (code, f"give {flag.split('=')[0]} to `maskloop serve`" in errors, relay.paths) == (2, True, [])


def test_a_line_for_openais_batch_api_is_refused_before_any_work(remote, relay):
    envelope = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": PROSE}}
    code, errors = remote([*rows(2), envelope])
    assert (code, "line 3 is in the form of OpenAI's Batch API" in errors, relay.paths) == (2, True, [])


def test_extract_uses_the_server_and_only_one_model(run, relay, other_model, monkeypatch):
    monkeypatch.setattr("maskloop.runtime.report.precheck", lambda *_, **__: None)  # It would start a worker.
    Path("s.json").write_text(json.dumps(SCHEMA))
    Path("a.txt").write_text("All is well.")
    command = ["extract", "--schema", "s.json"]
    assert run("a.txt", "--url", relay.url, command=command)[:2] == (0, '{"ok": true}\n')
    relay.faults = chain([Relay.pass_on], other_model)
    code, printed, errors = run("a.txt", "a.txt", "--url", relay.url, command=command)
    assert (code, printed, "another model" in errors) == (2, "", True)


def test_a_table_is_filled_and_scored_without_the_engine_or_the_hub(daemon, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(SCHEMA))
    (tmp_path / "in.csv").write_text("text,ok\nfine,true\nbad,false\n")
    script = """if True:
        import sys
        from maskloop.cli import main
        code = main(sys.argv[1:])
        heavy = {"mlx", "mlx_lm", "transformers", "huggingface_hub", "maskloop.engine.model.loading"}
        sys.exit(code or ", ".join(heavy & sys.modules.keys()) or 0)
    """
    flags = ["--url", daemon.url, "--template", "{text}", "--schema", "s.json", "--expected", "ok"]
    command = [sys.executable, "-c", script, "batch", *flags, "in.csv", "out.csv"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "ok: 1 of 2 right" in done.stdout
    assert [row[:3] for row in read_csv(tmp_path / "out.csv")[1:]] == [
        ["fine", "true", "true"],
        ["bad", "false", "true"],
    ]
