"""A table's job survives a kill, and never costs its user a file."""

import errno
import fcntl
import gc
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import maskloop
from maskloop.cli.batch.files import OutputFile
from tests.support import scripted_batch
from tests.support.batches import object_of, read_csv, result

ROOT = Path(__file__).parents[2]


def numbered(count):
    return "id,text\n" + "".join(f"{number:05},t{number % 70}\n" for number in range(count))


def test_a_job_that_is_killed_half_way_comes_out_complete_and_in_order(fill, echo, folder, tmp_path):
    schema = object_of(echo={"type": "string"})
    (tmp_path / "in.csv").write_text(numbered(200))
    (tmp_path / "s.json").write_text(json.dumps(schema))
    flags = ["--model", folder, "--schema", "s.json", "--template", "{text}", "in.csv", "out.csv"]
    command = [sys.executable, "-m", scripted_batch.__name__, "100", *flags]
    killed = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, check=False)
    assert (killed.returncode, (tmp_path / "out.csv").exists()) == (-signal.SIGKILL, False), killed.stderr
    done = (tmp_path / "out.csv.records.jsonl").read_bytes().count(b"\n")
    echo.script = {f"t{number}": result(json.dumps({"echo": f"t{number}"})) for number in range(70)}
    assert (fill(None, schema=schema)[0], len(echo.asked), 0 < done < 100) == (0, 200 - done, True)
    assert read_csv(tmp_path / "out.csv")[1:] == [[f"{n:05}", *[f"t{n % 70}"] * 2, "", ""] for n in range(200)]


def test_nothing_is_held_for_each_row(fill, echo, monkeypatch):
    """Live objects are counted as the last row is answered after the others have resumed, and as it is written."""
    counts = []

    def count():
        gc.collect()
        counts.append(sys.getallocatedblocks())

    async def answer(prompt, _):
        echo.asked.clear(), echo.options.clear()
        if prompt == "last":
            count()
        return result(prompt)

    def record_at(file, start, read=OutputFile.record_at):
        if b'"last"' in (data := read(file, start)):
            count()
        return data

    echo.answer, peaks = answer, []
    monkeypatch.setattr(OutputFile, "record_at", record_at)
    for rows in (10, 210, 1210):  # The first round fills caches.
        fill(numbered(rows), target=f"{len(peaks)}.csv")
        counts.clear()
        assert fill(numbered(rows) + "x,last\n", target=f"{len(peaks)}.csv")[0] == 0
        peaks.append(max(counts))
    assert peaks[2] - peaks[1] < 900, peaks


def test_a_finished_job_is_left_as_it_is_and_a_lost_table_costs_no_answer(fill, echo, tmp_path):
    fill(numbered(3))
    before, data = (table := tmp_path / "out.csv").stat(), table.read_bytes()
    assert (fill(None)[0], table.stat().st_ino, table.stat().st_mtime_ns) == (0, before.st_ino, before.st_mtime_ns)
    table.unlink()
    assert (fill(None)[0], table.read_bytes(), echo.opened) == (0, data, 1)


def test_rows_that_are_moved_added_or_repeated_keep_their_own_answers(fill, echo, tmp_path):
    async def answer(prompt, _):
        return result(f"{prompt}{len(echo.asked)}")

    echo.answer = answer
    fill("text,note\na,1\nb,2\na,3\n")
    (tmp_path / "out.csv").chmod(0o640)
    assert fill("note,text\nx,c\ny,a\nz,a\nv,a\nw,b\n")[0] == 0
    assert [" ".join(row[:3]) for row in read_csv(tmp_path / "out.csv")[1:]] == [
        *("x c c4", "y a a1", "z a a3", "v a a5", "w b b2")
    ]
    assert (tmp_path / "out.csv").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("flags", [["--system", "Be brief."], ["--quantize", "4"]])
def test_another_request_or_model_is_refused_until_pruned(fill, echo, tmp_path, flags):
    fill("text\na\n")
    echo.script["a"] = result("new")
    for more, status, answer in [([], 2, "a"), (["--prune"], 0, "new")]:
        assert (fill(None, *flags, *more)[0], read_csv(tmp_path / "out.csv")[1][1]) == (status, answer)


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("in.csv", "is the input file"),
        ("link.csv", "is the input file"),
        ("mine.csv", "left as it is"),
        ("folder.csv", "ordinary file"),
        ("out.xlsx", "name a .csv"),
    ],
)
def test_a_file_that_is_not_ours_is_left_alone(fill, echo, tmp_path, target, cause):
    (tmp_path / "in.csv").write_text("text\na\n")
    (tmp_path / "link.csv").symlink_to("in.csv")
    (tmp_path / "mine.csv").write_text("text,answer,overruled,error\n")
    (tmp_path / "folder.csv").mkdir()
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()}
    status, _, err = fill(None, "--prune", target=target)
    assert (status, echo.opened, cause in err) == (2, 0, True)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_table_that_was_corrected_even_during_the_run_is_not_written_over(fill, echo, tmp_path):
    async def answer(prompt, _):
        (tmp_path / "out.csv").write_text("corrected")
        return result(prompt)

    fill("text\na\n")
    echo.answer = answer
    for _ in range(2):
        status, _, err = fill("text\na\nb\n", "--prune")
        assert (status, (tmp_path / "out.csv").read_text(), "move it away" in err) == (2, "corrected", True)
    (tmp_path / "out.csv").unlink()
    assert (fill(None)[0], echo.asked) == (0, ["a", "b"])


def test_a_table_whose_records_are_gone_is_not_answered_again(fill, echo, tmp_path):
    fill("text\na\n")
    (tmp_path / "out.csv.records.jsonl").unlink()
    assert (fill(None)[0], echo.asked) == (2, ["a"])


def test_a_second_run_on_one_table_is_refused(fill, tmp_path):
    (tmp_path / "link.csv").symlink_to("out.csv")
    with (tmp_path / "out.csv.records.jsonl").open("w") as records:
        fcntl.flock(records, fcntl.LOCK_EX)
        assert all("another run is writing" in fill("text\na\n", target=name)[2] for name in ("out.csv", "link.csv"))


def test_an_input_that_changes_during_the_run_gets_no_other_rows_answer(fill, echo, tmp_path):
    async def answer(prompt, _):
        (tmp_path / "in.csv").write_text("text\nb\n")
        return result(prompt)

    echo.answer = answer
    status, _, err = fill("text\na\n")
    assert (status, "row 2 of in.csv changed" in err, (tmp_path / "out.csv").exists()) == (3, True, False)


def test_a_run_that_stops_early_leaves_the_last_table_whole(fill, echo, tmp_path, monkeypatch):
    def replace(path, target, replace=Path.replace):
        if target.name == "out.csv":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(path, target)

    fill("text\na\n")
    before = (tmp_path / "out.csv").read_bytes()
    echo.script["b"] = maskloop.UnavailableError("closed")
    assert (fill("text\na\nb\n")[0], (tmp_path / "out.csv").read_bytes()) == (3, before)
    echo.script.clear()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        assert (fill(None)[0], (tmp_path / "out.csv").read_bytes()) == (3, before)
    assert (fill(None)[0], len(read_csv(tmp_path / "out.csv")), echo.asked) == (0, 3, ["a", "b", "b"])
    assert not list(tmp_path.glob(".*copy"))


def test_a_table_that_an_earlier_version_wrote_resumes_with_no_row_redone(fill, echo, tmp_path):
    shutil.copytree(ROOT / "tests/stored/table", tmp_path, dirs_exist_ok=True)
    before = (tmp_path / "out.csv").read_bytes()
    flags = "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--choice", "positive,negative", "--confidence"
    assert fill(None, *flags, template="Review: {text}")[0] == 1
    assert (echo.opened, (tmp_path / "out.csv").read_bytes()) == (0, before)
    (tmp_path / ".out.csv.maskloop-stamp").write_text('{"version": 2}')
    assert "a later release" in fill(None, *flags, template="Review: {text}")[2]


def test_progress_counts_rows_on_a_terminal(fill, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    err = fill(numbered(3))[2]
    assert ("3/3" in err, "row/s" in err or "s/row" in err) == (True, True)


def test_records_under_a_tables_name_are_left_whole_and_resume_once_renamed(fill, echo, tmp_path):
    fill("text\na\n", target="out.jsonl")
    before = (table := (tmp_path / "out.jsonl").rename("out.csv")).read_bytes()
    status, _, err = fill(None, "--prune")
    assert (status, table.read_bytes(), "rename it to out.csv.records.jsonl" in err) == (2, before, True)
    table.rename("out.csv.records.jsonl")
    assert (fill(None)[0], echo.asked) == (0, ["a"])
