"""How many of a changelog's releases `extract` finds, with their dates.

The right answer is read from FILE by `--pattern`, a regex with the groups `version` and `date`. A release is found if
an item has its version, give or take a "v" or brackets, and its date. An item with no release's version is invented.
"""

import argparse
import datetime
import re
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

import maskloop

HEADING = r"^(?:#+ |Version )?\[?(?P<version>v?\d+\.\d[\w.-]*)\]?(?:[- (\n]|Released)+(?P<date>[\w, -]*\d\d)?"
FORMS = ["%Y %m %d", *(form % month for month in ("%b", "%B") for form in ("%%d %s %%Y", "%s %%d %%Y"))]


class Release(BaseModel):
    version: maskloop.Quote
    date: datetime.date | None


def day(written):
    words = " ".join(re.findall(r"\w+", re.sub(r"(?<=\d)(st|nd|rd|th)", "", written or "")))
    for form in FORMS:
        with suppress(ValueError):
            return datetime.datetime.strptime(words, form).date()
    return None


def plain(version):
    return version.removeprefix("Version").strip("[]v ")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", metavar="FILE", type=Path, nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--pattern", default=HEADING)
    parser.add_argument("--wrong", action="store_true", help="print what is missed, and what is invented")
    arguments = parser.parse_args()

    print("| File | Tokens | Dated releases | Found | Twice | Invented | Tokens read | Seconds |\n" + "|---" * 8 + "|")
    with maskloop.load(arguments.model) as llm:
        for file in arguments.files:
            text, started = file.read_text(), time.perf_counter()
            right = {
                plain(each["version"]): day(each["date"]) for each in re.finditer(arguments.pattern, text, re.MULTILINE)
            }
            result = llm.extract(text, output=list[Release], instructions="List the releases.")
            seconds, items = time.perf_counter() - started, [(plain(each.version), each.date) for each in result.value]
            dated = {(version, date) for version, date in right.items() if date}
            twice = [version for version, count in Counter(version for version, _ in items).items() if count > 1]
            invented = [item for item in items if item[0] not in right]
            counts = [len(dated), len(dated & set(items)), len(twice), len(invented)]
            read = result.usage.prompt_tokens - result.usage.cached_tokens
            cells = [file.name, f"{llm.count_tokens(text, raw=True):,}", *counts, f"{read:,}", f"{seconds:.0f}"]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
            if arguments.wrong:
                print(f"  missed: {sorted(dated - set(items))}\n  twice: {twice}")
                print(f"  others: {[each for each in items if each not in dated]}")


if __name__ == "__main__":
    main()
