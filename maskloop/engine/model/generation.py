"""The sampling that a model's makers recommend, in its generation_config.json."""

import json
from pathlib import Path

from maskloop.log import logger

_RANGES = {
    "temperature": (0, 1e6),
    "top_k": (0, 2**31),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, 1e6),
}
"""Each setting has the name of the option that it is a default for."""


def recommended_sampling(folder: Path) -> dict[str, float]:
    """A setting that no request could give is left out, with a warning, or every request would be refused for it."""
    try:
        settings = dict(json.loads((folder / "generation_config.json").read_bytes()))
    except (OSError, ValueError, TypeError):  # The file is optional, and loading the model reports one that is broken.
        return {}
    sampling: dict[str, float] = {}
    for name, (low, high) in _RANGES.items():
        value = settings.get(name)
        if isinstance(value, int | float) and low <= value <= high:
            sampling[name] = int(value) if name == "top_k" else value
        elif value is not None and (name, value) != ("top_k", -1):  # vLLM writes -1 for no limit.
            logger().warning("a setting in generation_config.json is out of range, so it is ignored", setting=name)
    return sampling | ({"temperature": 0} if settings.get("do_sample") is False else {})
