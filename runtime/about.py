"""What the daemon tells its clients of the loaded model."""

import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

from maskloop.errors import ModelError
from maskloop.sizing.device import on_gpu
from maskloop.sizing.model.config import Config
from maskloop.sizing.model.parameters import parameters
from maskloop.sizing.model.weights import FILES

if TYPE_CHECKING:
    from maskloop.engine.model.loading import Loaded


@dataclass(frozen=True, kw_only=True)
class About:
    name: str
    digest: str
    """Of the config, and of the weights' names and sizes. Replicas of one model agree on it."""
    modified: float
    architecture: str
    dimensions: dict[str, int]
    """Under `Config`'s names. 0 is unknown."""
    parameters: int
    precision: str
    weight_bytes: int
    on_gpu: bool
    thinks: bool


def describe(loaded: "Loaded") -> About:
    folder = loaded.source.folder
    files = {file.name: file.stat() for file in sorted(folder.glob(FILES))}
    identity = (folder / "config.json").read_bytes() + repr([(n, s.st_size) for n, s in files.items()]).encode()
    config = Config.read(folder, strict=False)
    try:
        count = sum(vars(parameters(config)).values())
    except (ModelError, ArithmeticError):
        count = 0
    quantisation = config.get("quantization")
    return About(
        name=loaded.source.name,
        digest=hashlib.sha256(identity).hexdigest(),
        modified=max(stat.st_mtime for stat in files.values()),
        architecture=str(config.get("model_type")),
        dimensions={name: config.number(name) for name in ("layers", "width", "heads", "kv_heads", "head_size")},
        parameters=count,
        precision=f"Q{quantisation.get('bits')}" if isinstance(quantisation, dict) else config.dtype,
        weight_bytes=loaded.plan.weights.bytes if loaded.plan.weights else 0,
        on_gpu=on_gpu(),
        thinks=loaded.tokenizer.dialect.thinks,
    )
