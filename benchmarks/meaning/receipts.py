"""Typed dates and totals, against the same fields as strings or quotes that are parsed. Dates are read day first."""

import datetime
import re
import statistics
import time
from contextlib import suppress

from pydantic import BaseModel

from maskloop import Quote

PROMPT = "Extract the date and the total of this receipt as JSON.\n\n{text}"
_DATE = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](?:\d\d?|[A-Za-z]{3,9})[-/. ]\d\d(?:\d\d)?")
_FORMS = ["%Y %m %d", *(f"%d {month} {year}" for month in ("%m", "%b", "%B") for year in ("%Y", "%y"))]


class Typed(BaseModel):
    date: datetime.date
    total: float


class Quotes(BaseModel):
    date: Quote
    total: Quote


class Strings(BaseModel):
    date: str
    total: str


def date_in(text):
    for form in _FORMS if (found := _DATE.search(text)) else ():
        with suppress(ValueError):
            return datetime.datetime.strptime(re.sub(r"[-/.]", " ", found[0]), form).date()
    return None


def number_in(text):
    found = re.search(r"\d[\d,]*(?:\.\d+)?", text)
    return found and float(found[0].replace(",", ""))


async def run(runtime, rows, arguments):
    right, costs = {(kind, name): 0 for kind in (Strings, Quotes, Typed) for name in ("date", "total")}, []
    absent = {Strings: 0, Quotes: 0}
    for row in rows:
        await runtime.generate(prompt := PROMPT.format(**row), max_tokens=1)  # So that neither pays for the prompt.
        spent, texts = {}, []
        for kind in (Strings, Quotes, Typed):
            started = time.perf_counter()
            limit = {"max_tokens": arguments.max_tokens, "on_limit": "close"}
            result = await runtime.generate(prompt, output=kind, source=row["text"], **limit)
            spent[kind] = result.usage.forward_passes, time.perf_counter() - started
            date, total = result.value.date, result.value.total
            right[kind, "date"] += str(date if kind is Typed else date_in(date)) == row["date"]
            right[kind, "total"] += (total if kind is Typed else number_in(total)) == row["total"]
            if kind in absent:
                absent[kind] += date not in row["text"]
            texts.append(result.text)
        if "/date" in result.overruled:
            costs.append([typed - plain for typed, plain in zip(spent[Typed], spent[Strings], strict=True)])
        if arguments.wrong and (str(date), total) != (row["date"], row["total"]):
            print(
                f"  {row['date']}, {row['total']}: {texts[0]:.90} {texts[1]:.90} {texts[2]} {result.overruled}",
                flush=True,
            )
    print("| Field | Right as a string | Right as a quote | Right when typed |\n|---|---|---|---|")
    for name in ("date", "total"):
        print(f"| {name} | {right[Strings, name]} | {right[Quotes, name]} | {right[Typed, name]} |")
    print(f"| Dates that the receipt doesn't hold as written | {absent[Strings]} | {absent[Quotes]} | |")
    if costs:
        passes, seconds = zip(*costs, strict=True)
        print(
            f"\n{len(costs)} dates were overruled. Against the strings, such an answer took "
            f"{statistics.median(passes):.0f} more passes at the median and {max(passes)} at most; "
            f"{statistics.median(seconds):.2f} s more, and {max(seconds):.2f} at most."
        )
