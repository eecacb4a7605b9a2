"""Finds a model's files, in a folder or on the Hub (whose client is slow to import), and says what is wrong there."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from maskloop import limits
from maskloop.errors import ModelError
from maskloop.sizing import device
from maskloop.sizing.device import Memory
from maskloop.sizing.model.weights import FILES as WEIGHTS
from maskloop.sizing.plan import Plan, plan_folder
from maskloop.types import BackendName

CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPU_MODEL = "mlx-community/Qwen3-4B-Instruct-2507-4bit"

Part = Literal["config", "tokenizer", "model"]
_SHARD = re.compile(r"model-\d+-of-(\d+)\.safetensors")
_LFS_POINTER = b"version https://git-lfs."


def default_model(backend: BackendName | None = None) -> str:
    return GPU_MODEL if device.uses_gpu(backend) else CPU_MODEL


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path
    plan: Plan
    backend: BackendName
    quantize: int | None = None
    """The plan is for this backend and this setting."""


def find(
    model: str | os.PathLike[str] | None,
    revision: str | None = None,
    memory: int | None = None,
    backend: str | None = None,
    quantize: int | None = None,
) -> Source:
    """Finds a model that fits in `memory`, or else in the device's. One that clearly can't fit is not even downloaded.
    Raises `ModelError`, and what `device.choose_backend` does."""
    chosen = device.choose_backend(backend)
    name, room = default_model(chosen) if model is None else os.fspath(model), device.model_memory(chosen)
    if memory is not None and memory <= room.total:
        room = Memory(memory, "given")
    seen = locate_config(name, revision)
    plan = plan_folder(seen, room, backend=chosen, quantize=quantize)
    if plan.weights and plan.weights.bytes * limits.ESTIMATE_TRUST > room.usable:
        plan.check_fit(name)
    folder = locate(name, revision)
    if folder != seen or not plan.weights or plan.weights.estimated:  # The download may have brought more.
        plan = plan_folder(folder, room, backend=chosen, quantize=quantize)
    if plan.weights and not plan.weights.estimated:
        plan.check_fit(name)
    return Source(name, folder, plan, chosen, quantize)


def locate(model: str | os.PathLike[str], revision: str | None = None, *, weights: bool = True) -> Path:
    """The model's folder. Downloads what is missing, with progress bars on standard error."""
    name = os.fspath(model)
    folder = _locate(name, revision, "model" if weights else "tokenizer")
    if weights and not any(folder.glob(WEIGHTS)):
        raise ModelError(f"model {name!r} has no weights in model*.safetensors; GGUF and .bin files can't be read")
    return folder


def locate_config(name: str, revision: str | None = None) -> Path:
    """A folder with the model's config.json. It asks the Hub only if that file is not on this disk."""
    path = _path(name)
    if path.name == "config.json" and path.is_file():
        return path.parent
    if not path.exists() and revision is None:
        # The cache's layout is documented, and the Hub's own lookup takes half a second to import.
        from huggingface_hub.constants import HF_HUB_CACHE

        repository = Path(HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
        with suppress(OSError):
            if (cached := repository / "snapshots" / (repository / "refs/main").read_text() / "config.json").is_file():
                return cached.parent
    return _locate(name, revision, "config")


def locate_adapter(adapter: str | os.PathLike[str]) -> Path:
    """Raises `ModelError`."""
    name = os.fspath(adapter)
    folder = _path(name, "adapter")
    for needed in ("adapter_config.json", "adapters.safetensors"):
        if not (folder / needed).is_file():
            fault = f"has no {needed}" if folder.is_dir() else "is not a folder"
            raise ModelError(f"adapter {name!r} {fault}; give the folder that `mlx_lm.lora` wrote")
    return folder


def _locate(name: str, revision: str | None, part: Part) -> Path:
    folder = _path(name)
    if name and folder.is_dir():
        if revision is not None:
            raise ModelError(f"{name!r} is a folder, so it has no revision {revision!r}")
    elif folder.is_file():
        raise ModelError(f"{name!r} is a file; give the folder that holds config.json and the safetensors weights")
    else:
        folder = _download(name, revision, part)
    if not (folder / "config.json").is_file():
        raise ModelError(f"model {name!r} has no config.json")
    return folder


def _path(name: str, kind: str = "model") -> Path:
    try:
        path = Path(name).expanduser()
        with suppress(FileNotFoundError, NotADirectoryError):
            path.stat()
    except (OSError, RuntimeError, ValueError) as error:
        raise ModelError(f"{kind} {name!r:.80} can't be looked for: {getattr(error, 'strerror', error)}") from None
    return path


def _download(name: str, revision: str | None, part: Part) -> Path:
    from maskloop.engine.model import hub

    return hub.fetch(name, revision, {"config": hub.CONFIG, "tokenizer": hub.TOKENIZER, "model": hub.MODEL}[part])


def reason(error: BaseException) -> str:
    """The whole message, on one line. A very long one loses its middle, since the cause may stand at either end."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    if isinstance(error, KeyError):
        return f"the entry {error} is missing"
    text, half = " ".join(str(error).split()), limits.REASON_CHARACTERS // 2
    if len(text) > limits.REASON_CHARACTERS:
        text = f"{text[:half]} [...] {text[-half:]}"
    return text or type(error).__name__


def damage(folder: Path, *patterns: str) -> str | None:
    """The first fault in the files that match. Ask only after a failure: a model may load in spite of one."""
    for file in sorted(file for pattern in patterns for file in folder.glob(pattern)):
        try:
            with file.open("rb") as content:
                if content.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    return f"{file} is only a Git LFS pointer; run `git lfs pull` there"
            if file.suffix == ".json":
                json.loads(file.read_bytes())
        except OSError as error:
            return reason(error)
        except (ValueError, RecursionError) as error:
            return f"{file} is not valid JSON: {reason(error)}"
    if WEIGHTS in patterns and (absent := next(missing_weights(folder), None)):
        return f"{folder} lacks {absent}"
    return None


def missing_weights(folder: Path) -> Iterator[str]:
    """The weight files that the folder lacks, going by its index and by the shards' own names."""
    present = {file.name for file in folder.glob(WEIGHTS) if file.is_file()}
    if not present:
        yield WEIGHTS
    listed: set[str] = set()
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        listed = set(json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"].values())
    if listed & present:  # A converted model may still have the index of its original.
        yield from sorted(name for name in listed - present if Path(name).match(WEIGHTS))
    counts = [int(match[1]) for name in present if (match := _SHARD.fullmatch(name))]
    if counts and len(counts) < min(counts):
        yield f"{min(counts) - len(counts)} of its {min(counts)} weight files"
