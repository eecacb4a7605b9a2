"""A JSON Schema inside a structural tag or a Lark grammar.

Nothing marks where its text lies in the answer, so there is no final check. A rule that masks can't express is
therefore refused. Nor can anything remember its keys, so those keep the schema's order.
"""

from functools import partial

from maskloop.errors import ConstraintError
from maskloop.grammar.compile.lowered import Lowered
from maskloop.grammar.compile.schema import lowering, reading, wrappers


def grammar(schema: object, spaces: int, prefix: str = "") -> str:
    read, writing = reading.read(wrappers.unwrapped(schema)), partial(lowering.Lowering, ordered=True)
    return exact(lowering.lower(read, extra_keys=False, spaces=spaces, writing=writing, prefix=prefix))


def exact(lowered: Lowered) -> str:
    if lowered.checked_after:
        raise ConstraintError(
            f"the rule {lowered.checked_after[0]} can't be enforced inside a structural tag or a Lark grammar; "
            "drop it, or pass that part alone as the output"
        )
    return lowered.grammar
