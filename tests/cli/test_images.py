"""Images in `maskloop run` and `maskloop batch`. The oracle is the embedded runtime."""

import json

import pytest

import maskloop
from tests.support import seeing
from tests.support.batches import jsonl, read_csv, saved
from tests.support.drawings import noise, url

ONE, OTHER = noise(1), noise(2)
LETTERS = "[a-z]{12}"


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    return seeing.save(tmp_path_factory.mktemp("seer"), "qwen2_5_vl")


@pytest.fixture(scope="module")
def expected(seer):
    """For the first image, the second, and both."""
    with maskloop.load(seer) as llm:
        output = maskloop.Regex(LETTERS)
        texts = [llm.generate("What?", images=each, output=output).text for each in ([ONE], [OTHER], [ONE, OTHER])]
    assert len(set(texts)) == 3
    return texts


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    ONE.save(folder / "one.png")
    OTHER.save(folder / "the other, é.png")
    return folder


@pytest.fixture
def batch(run, seer):
    return lambda *flags, model=seer: run("--regex", LETTERS, *flags, command=("batch", "--model", str(model)))


def test_run_shows_each_image(run, seer, data, expected):
    images = "--image", "data/one.png", "--image", "data/the other, é.png"
    assert run(*images, "--regex", LETTERS, "What?", command=("run", "--model", str(seer)))[:2] == (
        0,
        f"{expected[2]}\n",
    )


def test_run_reports_a_missing_image_before_it_looks_for_the_model(run):
    status, _, err = run("--image", "gone.png", "What?", command=("run", "--model", "./none"))
    assert (status, "gone.png" in err) == (2, True)


def test_lines_have_images_and_a_replaced_picture_is_asked_about_again(batch, data, expected, out):
    parts = [{"type": "image", "image": "the other, é.png"}, {"type": "text", "text": "What?"}]
    rows = [
        {"prompt": "What?", "images": "one.png"},
        {"messages": [{"role": "user", "content": parts}]},
        {"prompt": "What?", "images": [url(ONE), "data/the other, é.png"], "image_detail": "high"},
        {"id": "late", "prompt": "What?", "images": ["late.png"]},
    ]
    (data / "in.jsonl").write_bytes(jsonl(rows))
    assert batch("data/in.jsonl", "out.jsonl")[0] == 1
    *answered, missing = saved(out)
    assert [record["text"] for record in answered] == expected
    assert "late.png" in missing["error"]["message"]

    ONE.save(data / "late.png")
    OTHER.save(data / "one.png")
    assert batch("data/in.jsonl", "out.jsonl")[0] == 2
    assert batch("--prune", "data/in.jsonl", "out.jsonl")[0] == 0
    assert [record["text"] for record in saved(out)] == [expected[1], expected[1], expected[2], expected[0]]


@pytest.mark.parametrize(("column", "flags"), [("images", ()), ("Scan", ("--image", "scan"))])
def test_a_column_has_each_rows_images(batch, data, expected, tmp_path, column, flags):
    both = ["one.png", "the other, é.png"]
    cells = [" one.png ", both[1], json.dumps(both), repr(both), "\r\n".join(both), ""]
    lines = (f'{n},"{cell.replace(chr(34), 2 * chr(34))}"' for n, cell in enumerate(cells))
    (data / "in.csv").write_text("\n".join([f"id,{column}", *lines]), encoding="utf-8")
    assert batch(*flags, "--template", "What?", "data/in.csv", "out.csv")[0] == 1
    header, *rows = read_csv(tmp_path / "out.csv")
    assert [row[header.index("answer")] for row in rows] == [*expected, expected[2], expected[2], ""]
    assert "nothing to ask" in rows[-1][header.index("error")]


@pytest.mark.parametrize(("cell", "sees"), [("one.png", False), ("https://shop.example/a.png", True), ("3", True)])
def test_a_column_of_data_that_is_named_images_changes_no_digest(batch, data, folder, seer, out, cell, sees):
    model = seer if sees else folder
    (data / "in.csv").write_text("prompt\nWhat?\n")
    batch("data/in.csv", "out.jsonl", model=model)
    before = saved(out)
    (data / "in.csv").write_text(f"prompt,images\nWhat?,{cell}\n")
    status, _, err = batch("data/in.csv", "out.jsonl", model=model)
    assert (status, saved(out), "not shown" in err) == (0, before, True)


def test_keys_of_data_that_are_named_like_the_options_change_no_digest(batch, data, folder, out):
    (data / "in.jsonl").write_bytes(jsonl([{"prompt": "What?"}]))
    batch("data/in.jsonl", "out.jsonl", model=folder)
    before = saved(out)
    (data / "in.jsonl").write_bytes(jsonl([{"prompt": "What?", "image": "one.png", "image_detail": "high"}]))
    assert (batch("data/in.jsonl", "out.jsonl", model=folder)[0], saved(out)) == (0, before)
