"""What closing and confidence add to a result, as the daemon and the commands write it."""

from typing import Any

from maskloop.types import Result


def findings(result: Result[Any]) -> dict[str, Any]:
    """Empty for a request that asked for neither."""
    members: dict[str, Any] = {"closed_early": True} if result.closed_early else {}
    if result.confidence is not None:
        members["confidence"] = {
            place: {"probability": each.probability, "masked": each.masked, "doubtful": each.doubtful}
            for place, each in result.confidence.items()
        }
    return members if result.probabilities is None else members | {"probabilities": result.probabilities}
