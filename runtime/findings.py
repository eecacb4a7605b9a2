"""What closing, overruling and confidence add to a result, as the daemon and the commands write it."""

from typing import Any

from maskloop.types import Result


def findings(result: Result[Any]) -> dict[str, Any]:
    """Empty for an answer that is all the model's own, unless confidence was asked for."""
    members: dict[str, Any] = {"closed_early": True} if result.closed_early else {}
    if result.overruled:
        members["overruled"] = result.overruled
    if result.confidence is not None:
        members["confidence"] = {
            place: {"probability": each.probability, "masked": each.masked, "doubtful": each.doubtful}
            | ({} if each.wanted is None else {"wanted": each.wanted})
            for place, each in result.confidence.items()
        }
    return members if result.probabilities is None else members | {"probabilities": result.probabilities}
