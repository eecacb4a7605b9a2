"""A table reads the same however it was saved, or is refused for a cause that is named, before the model loads."""

import gzip
import io
import json
import os
import sys
import threading
import zipfile

import pytest

from maskloop import limits
from tests.support.batches import jsonl, object_of, read_csv, result, saved

ROWS = [["id", "text"], ["007", "Café, au lait; s'il"], ["8", 'say "no"\nor not']]
BODY = '007,"Café, au lait; s\'il"\n8,"say ""no""\nor not"\n'
PLAIN = "id,text\n" + BODY
RECORDS = [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]


def between(mark, end="\n"):
    return f'id{mark}text{end}007{mark}"Café, au lait; s\'il"{end}8{mark}"say ""no""\nor not"{end}'


SAVED = {
    "plain.csv": PLAIN,
    "marked.csv": PLAIN.encode("utf-8-sig"),
    "windows.csv": between(",", "\r\n"),
    "old-mac.csv": between(",", "\r"),
    "unended.csv": PLAIN[:-1],
    "unicode.txt": between("\t", "\r\n").encode("utf-16"),
    "tabs.tsv": between("\t"),
    "misnamed.csv": between("\t"),
    "semicolons.csv": between(";"),
    "spaced.csv": between(", "),
    "declared.csv": "sep=^\r\n" + between("^"),
    "blank-rows.csv": "\n,\nid,text\n\n" + BODY + " , \n,,,\n",
    "empty-columns.csv": between(",", ",,\n"),
    "titles.csv": "Tickets,\n\nExported on Monday\n" + PLAIN,
    "array.json": json.dumps(RECORDS, indent=2),
    "array-from-windows.json": json.dumps(RECORDS, ensure_ascii=False).encode("utf-16"),
    "lines.jsonl": jsonl(RECORDS),
    "lines-from-windows.jsonl": jsonl(RECORDS).decode().replace("\n", "\r\n").encode("utf-16"),
    "lines.csv": jsonl(RECORDS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(fill, tmp_path, name):
    assert fill(SAVED[name], source=name, target="out.tsv")[0] == 0
    header, *rows = read_csv(tmp_path / "out.tsv", delimiter="\t")
    assert header == ["id", "text", "answer", "overruled", "error"]
    assert rows == [[*row, row[1], "", ""] for row in ROWS[1:]]


def test_another_encoding_is_read_when_it_is_named_and_excel_is_told_of_the_change(fill, tmp_path):
    assert fill(between(";").encode("cp1252"), "--encoding", "cp1252")[0] == 0
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbfid;text;answer;")
    assert [row[:2] for row in read_csv(tmp_path / "out.csv", delimiter=";")] == ROWS


def test_odd_headers_and_short_rows_are_kept_as_they_are(fill, tmp_path):
    assert fill(", Text ,note,note\n0,a,=1+1,x\n1,b\n")[0] == 0
    assert [row[:5] for row in read_csv(tmp_path / "out.csv")] == [
        ["", " Text ", "note", "note", "answer"],
        ["0", "a", "=1+1", "x", "a"],
        ["1", "b", "", "", "b"],
    ]


def test_tabs_with_no_quoting_keep_their_quotes(fill, echo):
    assert fill('id\ttext\n1\t"Hi" she said\n2\t"open\n3\tlast\n', source="in.tsv")[0] == 0
    assert echo.asked == ['"Hi" she said', '"open', "last"]


def test_an_array_is_read_across_any_boundary(fill, echo, monkeypatch):
    monkeypatch.setattr(limits, "TABLE_SAMPLE_BYTES", 4)
    items = " , ".join(['{"text": "é]\\"%d"}' % number + " " * number for number in range(9)])  # noqa: UP031
    status, _, err = fill(f"[ {items}, 123456789 ] \n", source="in.json")
    assert (status, echo.asked) == (1, [f'é]"{number}' for number in range(9)])
    assert "row 10: the line is not a JSON object" in err


def workbook():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return data.getvalue()


REFUSED = [
    ("in.csv", PLAIN.encode("cp1252"), "Caf\\xe9, au lait;'; save it as UTF-8, or name its encoding"),
    ("in.xlsx", workbook(), "is a workbook such as .xlsx"),
    ("in.csv", workbook(), "is a workbook such as .xlsx"),
    ("in.csv.gz", gzip.compress(b"text"), "gzip"),
    ("in.csv", "", "has nothing in its first"),
    ("in.csv", "id,text\n1,a\n2,b,c\n", "row 3 of in.csv has 3 cells, but the header has 2"),
    ("in.csv", 'id,text\n1,a\n2,"b\n3,c\n', "row 3 of in.csv has a double quote that doesn't close"),
    ("in.tsv", 'id\ttext\n1\t"a\nb"\n2\t"cut', "row 3 of in.tsv has a double quote that doesn't close"),
    ("in.csv", "text,text\na,b\n", "has 2 such columns"),
    (
        "in.csv",
        "Title\nid;texts\n1;a,b,c\n",
        'no column of in.csv; did you mean "texts"? Its columns are "id", "texts"',
    ),
    ("in.csv", "id,kind\n1,image\n2,text\n3,sound\n", "is row 3, but the rows above it are as full"),
    ("in.json", '[{"text": "a"},\n{"text": b}]', "not valid JSON at line 2 ('b}]')"),
    ("in.json", '[{"text": "a"}', "the end of the file"),
    ("in.json", '[{"text": "a"}] []', "more after the array's end"),
    ("in.json", '["a"]', "no item of in.json is an object"),
    ("in.json", '{\n"data": [\n{"text": "a"}\n]}', "is one JSON object over many lines"),
    ("in.json", '{"id":{"a":1,"b":2},"text":{"a":"x","b":"y"}}', 'orient="records"'),
    ("in.jsonl", '{"text":{"0":"x","1":"y"}}', 'orient="records"'),
    ("in.json", '{"columns":["text"],"index":[0],"data":[["x"]]}', 'orient="records"'),
    ("in.json", '{"id":[1,2],"text":["x","y"]}', 'orient="records"'),
    ("in.jsonl", '{"body": "a"}', 'Its columns are "body"'),
    ("in.parquet", PLAIN, "can't read in.parquet as Parquet"),
]


@pytest.mark.parametrize(("name", "data", "cause"), REFUSED, ids=[cause[:30] for *_, cause in REFUSED])
def test_a_file_that_could_be_misread_is_refused(fill, echo, tmp_path, name, data, cause):
    status, _, err = fill(data, source=name)
    assert (status, echo.opened, os.listdir(tmp_path)) == (2, 0, [name])  # noqa: PTH208
    assert cause in err


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{text.upper}", '"text.upper", which is no column'),
        ("{text[0]}", '"text[0]", which is no column'),
        ("{text!r}", '"text!r", which is no column'),
        ('{text} as {"a": 1}', "write {{ or }}"),
        ("{text} {", '"{" at character 8'),
        ("{}", '"{}" at character 1'),
        ("{{text}}", "names no column"),
        (None, 'has no column "prompt"'),
    ],
)
def test_a_template_names_columns_and_nothing_else(fill, echo, template, cause):
    status, _, err = fill(PLAIN, template=template)
    assert (status, echo.opened, cause in err) == (2, 0, True)


def test_records_of_mere_data_need_a_template(fill, echo):
    status, _, err = fill(json.dumps(RECORDS), source="in.json", target="out.jsonl", template=None)
    assert (status, 'has no column "prompt"' in err) == (2, True)


def test_a_template_takes_any_name_and_a_cells_braces_stay_text(fill, echo):
    assert fill("a b,x.y,0\n{x.y},{{,\\1\n", template='{{"k": {a b}}} {x.y}{0}{a b}')[0] == 0
    assert echo.asked == ['{"k": {x.y}} {{\\1{x.y}']


def test_under_a_template_no_key_is_an_option_and_numbers_keep_their_digits(fill, echo, out):
    row = b'{"id": 7, "text": 1.10, "seed": [1e2, null], "context": "sea", "max_token": 1}'
    assert fill(row, source="in.jsonl", target="out.jsonl", template="{text} {seed}")[0] == 0
    assert echo.options == [{"output": None}]
    assert [(record["id"], record["text"]) for record in saved(out)] == [(7, "1.10 [1e2, null]")]


def test_a_column_called_prompt_needs_no_template_and_has_the_digest_of_its_line(fill, echo, out):
    assert fill("id,prompt\na,go\n", target="out.jsonl", template=None)[0] == 0
    assert fill('[{"id": "a", "prompt": "go"}]', source="in.json", target="out.jsonl", template=None)[0] == 0
    assert (echo.asked, len(saved(out))) == (["go"], 1)


def test_a_row_with_nothing_to_ask_keeps_its_place_and_gets_no_answer(fill, echo, tmp_path):
    assert fill(jsonl([{"id": 1}, b"{oops", {"text": "a"}]), source="in.jsonl", template="Say {text}")[0] == 1
    _, blank, torn, whole = read_csv(tmp_path / "out.csv")
    assert (blank[:3], 'nothing in "text"' in blank[-1], "not valid JSON" in torn[-1]) == (["1", "", ""], True, True)
    assert (whole, echo.asked) == (["", "a", "Say a", "", ""], ["Say a"])


def test_a_table_may_come_through_a_pipe(fill, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[PLAIN.encode()], daemon=True).start()
    assert fill(None, source="pipe")[0] == 0
    assert [row[:2] for row in read_csv(tmp_path / "out.csv")] == ROWS


@pytest.mark.parametrize("names", [{"source": "in.parquet"}, {"target": "out.parquet"}])
def test_parquet_without_pyarrow_says_what_to_install(fill, echo, monkeypatch, names):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    status, _, err = fill(PLAIN, **names)
    assert (status, echo.opened, "maskloop[tables]" in err) == (2, 0, True)


QUOTING = object_of(who={"type": "string", "x-quote": True})


def test_quotes_come_from_the_cells_that_the_template_names(fill, echo, out):
    echo.script["From a: b"] = result('{"who": "b"}', spans={"/who": (2, 3)})
    assert fill("x,text,source\na,b,web\n", target="out.jsonl", template="From {x}: {text}", schema=QUOTING)[0] == 0
    assert (echo.options[0]["source"], saved(out)[0]["spans"]) == ("a\nb", {"/who": [2, 3]})


def test_a_lines_source_is_its_own_unless_it_has_something_to_quote(batch, echo, out, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(QUOTING))
    tool = {"name": "f", "parameters": QUOTING}
    shapes = [
        {},
        {"schema": QUOTING},
        {"json": True, "tools": [tool]},
        {"json": True},
        {"schema": {"title": "x-quote"}},
    ]
    rows = [{"prompt": str(number), "source": "web"} | shape for number, shape in enumerate(shapes)]
    assert batch(rows, "--schema", "s.json")[0] == 0
    assert [options.get("source") for options in echo.options] == ["web", "web", "web", None, None]
    assert not any("spans" in record for record in saved(out))
    assert batch([row | {"source": "mail"} for row in rows], "--schema", "s.json", "--prune")[0] == 0
    assert echo.asked[len(rows) :] == ["0", "1", "2"]


READ = {
    "title": ("Text,,\r\n,,\r\nid,text,stars\r\n1,a,5\r\n", ["a"], "is row 3"),
    "centred title": (",Text,\nid,text,stars\n1,a,5\n", ["a"], "is row 2"),
    "title and date": ("Text,May,\nid,text,stars\n1,a,5\n", ["a"], "is row 2"),
    "bare title": ("Text\nid;text;stars\n1;a;5\n", ["a"], "is row 2"),
    "title alone has the name": ("Text,\nid,body\n", ["id"], "if that row is a title"),
    "index with no name": (",text\n0,text\n1,b\n", ["text", "b"], ""),
    "one column": ('text\nHi, text\nDear Sir,\n"a;\nb"\n', ["Hi, text", "Dear Sir,", "a;\nb"], "the only column"),
    "stray quotes": ('id\ttext\n1\t"Best\n2\tfine\n3\t55"\n', ['"Best', "fine", '55"'], "read as text"),
    "stray quotes in a row": ('text\tsize\n"Best\t55"\n', ['"Best'], "read as text"),
    "quoted tab": ('id\ttext\n1\t"a\tb"\n', ["a\tb"], ""),
    "quoted lines": ('id\ttext\n1\t"a\nb\n2\tc"\n', ["a\nb\n2\tc"], "join several lines into row 2"),
    "blank rows": ("id,text\n1,a\n,\n\n2,b\n\n", ["a", "b"], "2 blank row(s)"),
    "blank cell": ('text\na\n""\nb\n', ["a", "b"], "1 blank row(s)"),
}


@pytest.mark.parametrize("name", READ)
def test_a_table_that_has_two_readings_gets_the_likelier_and_a_note(fill, echo, name):
    data, asked, note = READ[name]
    status, _, err = fill(data)
    assert (status, echo.asked, note in err, "Note" in err) == (0, asked, True, bool(note))


@pytest.mark.parametrize("is_piped", [False, True])
def test_jsonl_is_read_in_the_encoding_that_is_named(fill, echo, tmp_path, is_piped):
    data, path = '{"prompt": "é"}\n'.encode("cp1252"), tmp_path / "in.jsonl"
    if is_piped:
        os.mkfifo(path)
        threading.Thread(target=path.write_bytes, args=[data], daemon=True).start()
    names = {"source": "in.jsonl", "target": "out.jsonl", "template": None}
    assert (fill(None if is_piped else data, "--encoding", "cp1252", **names)[0], echo.asked) == (0, ["é"])
