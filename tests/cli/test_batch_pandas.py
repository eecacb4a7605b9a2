"""Parquet that pandas saved reads as pandas shows it, and pandas can read what a batch writes."""

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from maskloop import limits
from tests.support.batches import read_csv


def test_an_index_that_is_stored_as_a_range_is_a_column(fill, echo, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "TABLE_BATCH_ROWS", 2)
    pd.DataFrame({"text": list("abc")}, pd.RangeIndex(10, 16, 2, name="id")).to_parquet("in.parquet")
    assert fill(None, source="in.parquet", template="{id}{text}")[0] == 0
    assert [row[1:3] for row in read_csv(tmp_path / "out.csv")] == [
        *(["id", "answer"], ["10", "10a"], ["12", "12b"], ["14", "14c"])
    ]
    assert fill(None, source="in.parquet", target="out.parquet")[0] == 0
    assert pd.read_parquet("out.parquet")["answer"].to_dict() == {10: "a", 12: "b", 14: "c"}


def test_a_period_is_copied_but_never_read_as_its_number(fill, echo):
    months = pd.period_range("2020-01", periods=1, freq="M")
    pd.DataFrame({"text": ["a"], "month": months}).to_parquet("in.parquet")
    for names in ({"target": "out.csv"}, {"target": "out.parquet", "template": "{month}"}):
        status, _, err = fill(None, source="in.parquet", **names)
        assert (status, echo.opened, '"month" of in.parquet has the type pandas.period' in err) == (2, 0, True)
    assert fill(None, source="in.parquet", target="out.parquet")[0] == 0
    assert list(pd.read_parquet("out.parquet")["month"]) == list(months)


def test_a_type_whose_library_is_not_imported_is_refused_too(fill):
    field = pa.field("text", pa.int64(), metadata={"ARROW:extension:name": "other.period"})
    pq.write_table(pa.table([[600]], schema=pa.schema([field])), "in.parquet")
    assert "has the type other.period" in fill(None, source="in.parquet")[2]


@pytest.mark.parametrize("columns", [[0], pd.MultiIndex.from_tuples([("in", "text")])], ids=["numbers", "levels"])
def test_pandas_reads_the_output_whatever_its_columns_were_named_by(fill, columns):
    pd.DataFrame([["a"]], ["x"], columns).to_parquet("in.parquet")
    assert fill(None, source="in.parquet", target="out.parquet", template=f"{{{columns[0]}}}")[0] == 0
    assert pd.read_parquet("out.parquet")["answer"].to_dict() == {"x": "a"}
