"""Fill a Dask dataframe through two replicas behind smg. Usage: python examples/with_dask.py [URL]

Start the replicas and the router first, as docs/replicas.md shows. The URL may also be that of one `maskloop serve`.
"""

import sys

import dask.dataframe as dd
import pandas as pd
from pydantic import BaseModel, Field

import maskloop


class Order(BaseModel):
    item: str = Field(max_length=30)
    quantity: int = Field(ge=1, le=999)


TEXTS = [
    "Please send 3 lamps.",
    "We need 12 chairs by Friday.",
    "I would like 2 desks.",
    "Could you ship 40 pencils?",
    "Our office wants 5 printers.",
    "Add 8 mugs to the order.",
]
COLUMNS = {"item": "string", "quantity": "Int64", "error": "string"}


def fill(part: pd.DataFrame, llm) -> pd.DataFrame:
    """A partition's rows all run at once, and the router spreads them over the replicas."""
    prompts = enumerate(f"Extract the order as JSON.\n\n{text}" for text in part["text"])
    rows = [{}] * len(part)
    for row, outcome in llm.generate_many(prompts, output=Order, max_tokens=100, on_limit="close"):
        rows[row] = {"error": str(outcome)} if isinstance(outcome, maskloop.MaskloopError) else dict(outcome.value)
    return part.assign(**pd.DataFrame(rows, part.index, list(COLUMNS)).astype(COLUMNS))


if __name__ == "__main__":
    # Dask pickles the connection into each worker, and none of them loads the model.
    with maskloop.connect(sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:30000") as llm:
        orders = dd.from_pandas(pd.DataFrame({"text": TEXTS}), npartitions=2)
        filled = orders.map_partitions(fill, llm, meta={"text": "string"} | COLUMNS)
        print(filled.compute(scheduler="processes", num_workers=2).to_csv(index=False), end="")
