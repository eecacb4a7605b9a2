"""What must hold in every simulation, whatever the scenario and the schedule. Each breach is a sentence."""

import asyncio
from collections.abc import Iterator, Mapping
from typing import Any

from maskloop.engine.protocol import RequestId
from maskloop.errors import AnswerError, ConstraintError, MaskloopError, OverloadedError
from maskloop.grammar.protocol import GrammarSpec
from maskloop.grammar.tools.offer import Offer
from maskloop.grammar.tools.reader import Speech
from maskloop.testing import judge
from maskloop.testing.rig import Record, Rig
from maskloop.testing.world import World
from maskloop.types import Result


def when_idle(rig: Rig, world: World, callers: Mapping[RequestId, "asyncio.Task[Any]"]) -> Iterator[str]:
    """Every message has been handled, and time is about to pass."""
    for id_, request in rig.host.requests.items():
        if request.cancelled:
            yield f"request {id_} was cancelled, but has not ended"
        if request.journal.current.keys() in ({"prefill"}, {"decode"}) and not world.running["step"]:
            yield f"request {id_} is ready to run, but the step loop is waiting for something else"
        caller = callers[id_]
        if caller.done() and (caller.cancelled() or not world.disturbed):
            yield (
                f"request {id_} runs on after its caller {'was cancelled' if caller.cancelled() else 'ended'}; "
                "cancel the task that made it, or start that task with sim.start"
            )
    if world.running["compile"] > 1:
        yield "two compiles are running at once"


def at_end(record: Record, ending: str, world: World) -> Iterator[str]:
    """A survivor's answer is the scripted one, and a failure has a cause of its own."""
    id_, outcome, row = record.request.id, record.request.answer.outcome, record.row
    text = "".join(chunk.text for chunk in record.request.answer.chunks)
    expected = "".join(row.pieces[: None if row.is_closed_early else row.max_tokens]) if row else ""
    if row and isinstance(row.constraint, GrammarSpec) and row.constraint.kind == "tools":
        expected = Speech(Offer.of(row.constraint)).feed(expected, final=True)[0]
    if not (text == expected if isinstance(outcome, Result) else expected.startswith(text)):
        yield f"request {id_} got {text!r:.80}, where the model under its constraint gives {expected!r:.80}"
    if type(outcome) is MaskloopError and outcome.__cause__:
        yield f"request {id_}: {outcome}"
    if row is None:
        return
    is_own = outcome is row.ending or isinstance(outcome, AnswerError | OverloadedError)
    if ending == "error" and not (is_own or world.hurt & {id_, row.constraint} or _is_malformed(row.constraint)):
        yield f"request {id_} failed, though no fault struck it: {outcome!r}"


def leftovers(rig: Rig, world: World) -> Iterator[str]:
    stats = rig.stats()
    counts = {
        "request(s)": stats.requests,
        "row(s) in the batch": stats.rows,
        "wanted compile(s)": stats.compiles,
        "request(s) awaiting admission": stats.waiting,
        "reservation(s) of memory": rig.host.admitted,
        "cache(s) in the engine": len(rig.engine.rows),
        "running compile(s)": world.running["compile"],
    }
    return (f"{count} {what}" for what, count in counts.items() if count)


def _is_malformed(constraint: object) -> bool:
    try:
        if isinstance(constraint, GrammarSpec):
            judge.vet(constraint)
    except ConstraintError:
        return True
    return False
