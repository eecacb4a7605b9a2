"""One output file holds one model's answers, and the files that earlier versions wrote still resume."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest

from maskloop import limits
from maskloop.engine.model import files
from maskloop.runtime import report
from tests.support.batches import asks, jsonl, saved

STORED = Path(__file__).parents[1] / "stored"
NAMED = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORED_FLAGS = {
    "first": ["--choice", "yes,no", "--system", "Be brief.", "--stop", "x", "--seed", "1", "--top-p", "0.9"],
    "second": ["--revision", "main", "--json", "--confidence", "--temperature", "0.2", "--min-p", "0.1"],
}
"""Commits f5f7703 and f991cdf wrote these files, with these flags and `--ignore n --max-tokens 9`. The first runs
only with the batch limits of the commit after it, and with empty `thinking` and `tool_calls` on its `Result`."""


def retrained(folder, to):
    """A copy that differs in one byte of its weights."""
    shutil.copytree(folder, to, dirs_exist_ok=True)
    data = bytearray((to / "model.safetensors").read_bytes())
    data[-2] ^= 1
    (to / "model.safetensors").write_bytes(data)
    return to


def adapter(folder, weights):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    (folder / "adapters.safetensors").write_text(weights)


@pytest.fixture
def refused(batch, echo, out):
    """Gives the message, having checked that nothing was asked or changed."""

    def refused(*flags):
        before, asked = out.read_bytes(), len(echo.asked)
        status, err = batch(asks(1, 2, 3), *flags)
        assert (status, out.read_bytes(), len(echo.asked)) == (2, before, asked)
        return err

    return refused


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """The hub has two commits of "a/b", and these are its branches. A download fills a real cache."""
    branches = {"main": "1" * 40, "next": "2" * 40}
    repository = tmp_path / "cache/models--a--b"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))

    def download(name, revision, needed):
        commit = branches.get(revision or "main", revision)
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / (revision or "main")).write_text(commit)
        snapshot = repository / "snapshots" / commit
        return retrained(folder, snapshot) if "2" in commit else shutil.copytree(folder, snapshot, dirs_exist_ok=True)

    monkeypatch.setattr(files, "_download", download)
    return branches


def test_another_model_is_refused_unless_its_answers_replace_the_old(batch, echo, out, refused, folder, tmp_path):
    batch([*asks(1, 2), {"prompt": 5}])
    retrained(folder, tmp_path / "other")
    assert f"2 answer(s) from another model, {folder}, but these flags name other" in refused("--model", "other")
    assert "from another model" in refused("--model", "not/downloaded")
    assert "nor a hub name" in refused("--model", "./mis/spe/lt", "--prune")
    assert batch(asks(1, 2, 3), "--model", "other", "--prune")[0] == 0
    assert [(record["id"], record["model"]) for record in saved(out)] == [(1, "other"), (2, "other"), (3, "other")]


def test_the_same_files_under_another_name_resume(batch, echo, folder, tmp_path, monkeypatch):
    shutil.copytree(folder, tmp_path / "m")
    (tmp_path / "link").symlink_to("m")
    (tmp_path / "m/notes.json").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    for count, name in enumerate([str(folder), "m", "./m/", "link", "~/m", "m/../m"], 1):
        assert batch(asks(*range(count)), "--model", name)[0] == 0
        assert len(echo.asked) == count


@pytest.mark.parametrize("changed", ["model.safetensors", "chat_template.jinja"])
def test_a_folder_whose_files_have_changed_is_another_model(batch, refused, folder, tmp_path, changed):
    shutil.copytree(folder, tmp_path / "m")
    batch(asks(1), "--model", "m")
    (tmp_path / "m" / changed).write_bytes((folder / changed).read_bytes()[:-1] + b"?")
    assert "the files there have changed since" in refused("--model", "m")


def test_a_large_file_is_known_by_samples_from_all_of_it(batch, refused, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FINGERPRINT_WHOLE_BYTES", 0)
    adapter(tmp_path / "a", "0" * 3 * limits.MIB)
    batch(asks(1), "--adapter", "a")
    adapter(tmp_path / "a", "0" * 2 * limits.MIB + "1" * limits.MIB)
    assert "changed since" in refused("--adapter", "a")


def test_an_adapter_that_is_added_dropped_swapped_or_retrained_is_refused(batch, echo, out, refused, tmp_path):
    adapter(tmp_path / "a", "first")
    adapter(tmp_path / "b", "other")
    batch(asks(1))
    assert "with the adapter a" in refused("--adapter", "a")
    assert "is not a folder" in refused("--adapter", "misspelt", "--prune")
    assert "with the adapter ." in refused("--adapter", ".")
    batch(asks(1), "--adapter", "a", "--prune")
    assert "with the adapter a" in refused()
    assert "with the adapter b" in refused("--adapter", "b")
    assert (batch(asks(1, 2), "--adapter", str(tmp_path / "a"))[0], echo.asked) == (0, ["p1", "p1", "p2"])
    adapter(tmp_path / "a", "again")
    assert "another model" in refused("--adapter", "a")


def test_quantize_is_recorded_and_another_setting_is_refused_but_changes_no_digest(batch, echo, out, refused):
    batch(asks(1))
    (whole,) = saved(out)
    assert "under --quantize 4; give the flags" in refused("--quantize", "4")
    batch(asks(1), "--quantize", "4", "--prune")
    (narrowed,) = saved(out)
    assert ("quantize" in whole, narrowed["quantize"], narrowed["digest"]) == (False, 4, whole["digest"])
    assert "under --quantize 4, but" in refused()
    assert "under --quantize 8" in refused("--quantize", "8")
    assert (batch(asks(1, 2), "--quantize", "4")[0], echo.asked) == (0, ["p1", "p1", "p2"])


def test_another_revision_is_refused_even_if_its_branch_has_the_same_name(batch, echo, out, refused, hub, tmp_path):
    first = hub["main"]
    batch(asks(1), "--model", "a/b")
    assert saved(out)[0]["revision"] == first
    assert "at revision next" in refused("--model", "a/b", "--revision", "next")
    shutil.rmtree(tmp_path / "cache")
    assert batch(asks(1, 2), "--model", "a/b", "--revision", "main")[0] == 0
    hub["main"] = hub["next"]
    assert f"give --revision {first}" in refused("--model", "a/b")
    assert (batch(None, "--model", "a/b", "--revision", first)[0], echo.asked) == (0, ["p1", "p2", "p3"])


def test_a_finished_file_needs_no_model(batch, echo, folder, tmp_path):
    shutil.copytree(folder, tmp_path / "m")
    batch(asks(1), "--model", "m")
    shutil.rmtree(tmp_path / "m")
    assert (batch(None, "--model", "m")[0], echo.opened) == (0, 1)


def named_only(out, *names):
    older = [{key: value for key, value in record.items() if key != "fingerprint"} for record in saved(out)]
    out.write_bytes(jsonl(record | {"model": name} for record, name in zip(older, names, strict=True)))


def test_records_that_name_only_a_model_are_held_to_that(batch, echo, out, refused, folder, tmp_path):
    batch(asks(1))
    (tmp_path / "link").symlink_to(folder)
    named_only(out, "link")
    assert "another model, link" in refused("--model", str(retrained(folder, tmp_path / "other")))
    assert "another model, link" in refused("--quantize", "8")
    adapter(tmp_path / "a", "first")
    assert (batch(asks(1, 2), "--adapter", "a")[0], echo.asked) == (0, ["p1", "p2"])
    assert "with the adapter a" in refused()


def test_a_file_that_an_earlier_version_let_two_models_write_resumes_with_either(batch, echo, out, folder):
    batch(asks(1, 2))
    named_only(out, "other", str(folder))
    status, err = batch(asks(1, 2, 3))
    assert (status, echo.asked, "already has answers from" in err) == (0, ["p1", "p2", "p3"], True)


@pytest.mark.parametrize("name", STORED_FLAGS)
def test_a_file_that_an_earlier_version_wrote_resumes_with_no_line_redone(batch, echo, out, name):
    lines, written = ((STORED / f"{name}.{end}.jsonl").read_bytes() for end in ("in", "out"))
    flags = ["--model", NAMED, "--ignore", "n", *STORED_FLAGS[name]]
    out.write_bytes(written)
    status, err = batch(lines, *flags)
    assert (status, echo.opened, out.read_bytes()) == (1, 0, written)
    assert f"{sum('error' in json.loads(record) for record in written.splitlines())} failed" in err
    assert batch(lines, *flags, "--top-k", "2")[0] == 2


def test_an_option_that_is_added_to_an_answered_line_is_noticed(batch, echo):
    batch(asks(1))
    assert batch([asks(1)[0] | {"think": True}])[0] == 2


def test_a_cache_salt_is_no_part_of_a_lines_digest(batch, echo):
    assert batch(asks(1, 2))[0] == 0
    assert batch([row | {"cache_salt": salt} for row, salt in zip(asks(1, 2), ["a", 7], strict=True)])[0] == 0
    assert echo.asked == ["p1", "p2"]


def test_only_a_new_job_imports_the_engine_during_its_check(batch, echo, monkeypatch):
    during = []
    monkeypatch.setattr(report, "precheck", lambda _, meanwhile: during.append(meanwhile is not None))
    assert batch(asks(1), "--regex", "p1")[0] == batch(None, "--regex", "p1")[0] == 0
    assert during == [True, False]


def test_a_source_was_a_column_to_the_release_before_quotes_but_counts_now(batch, echo, out, folder):
    row = {"id": 1, "prompt": "1", "schema": {"type": "string", "x-quote": True}, "context": 500}
    assert (batch([row])[0], batch([row | {"source": "foo bar"}])[0]) == (0, 2)
    named_only(out, str(folder))
    assert (
        saved(out)[0]["digest"] == "6282ab70dec7588ca24daf8d"
    )  # Commit f991cdf wrote this for the line with its source.
    assert (batch([row | {"source": "foo bar"}])[0], echo.asked) == (0, ["1"])
    assert batch([row | {"source": "foo bar", "think": True}])[0] == 2
