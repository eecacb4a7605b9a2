"""Finds a model's files, in a folder or on the Hugging Face Hub. The Hub's client is slow to import."""

import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maskloop import limits
from maskloop.errors import ModelError
from maskloop.sizing import device
from maskloop.sizing.device import Memory
from maskloop.sizing.plan import Plan, plan_folder
from maskloop.sizing.weights import FILES as WEIGHTS

CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPU_MODEL = "mlx-community/Qwen3-4B-Instruct-2507-4bit"

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]


def default_model() -> str:
    return GPU_MODEL if device.on_gpu() else CPU_MODEL


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path
    plan: Plan


def find(model: str | os.PathLike[str] | None, revision: str | None = None, memory: int | None = None) -> Source:
    """A model that fits in `memory`, or else in the device's. One that clearly can't is not even downloaded.

    Raises `ModelError`.
    """
    name, room = default_model() if model is None else os.fspath(model), device.model_memory()
    if memory is not None and memory <= room.total:
        room = Memory(memory, "given")
    seen = locate_config(name, revision)
    plan = plan_folder(seen, room)
    if plan.weights and plan.weights.bytes * limits.ESTIMATE_TRUST > room.usable:
        plan.check_fit(name)
    folder = locate(name, revision)
    if folder != seen or not plan.weights or plan.weights.estimated:  # The download may have brought more.
        plan = plan_folder(folder, room)
    if plan.weights and not plan.weights.estimated:
        plan.check_fit(name)
    return Source(name, folder, plan)


def locate(model: str | os.PathLike[str], revision: str | None = None, *, weights: bool = True) -> Path:
    """The model's folder. Downloads what is missing, with progress bars on standard error."""
    name = os.fspath(model)
    folder = _locate(name, revision, _SMALL_FILES + [WEIGHTS] * weights)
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
    return _locate(name, revision, ["config.json"])


def _locate(name: str, revision: str | None, needed: list[str]) -> Path:
    folder = _path(name)
    if name and folder.is_dir():
        if revision is not None:
            raise ModelError(f"{name!r} is a folder, so it has no revision {revision!r}")
    elif folder.is_file():
        raise ModelError(f"{name!r} is a file; give the folder that holds config.json and the safetensors weights")
    else:
        folder = _download(name, revision, needed)
    if not (folder / "config.json").is_file():
        raise ModelError(f"model {name!r} has no config.json")
    return folder


def _path(name: str) -> Path:
    try:
        path = Path(name).expanduser()
        path.exists()
    except (OSError, RuntimeError) as error:
        raise ModelError(f"model {name!r:.80} can't be looked for: {getattr(error, 'strerror', error)}") from None
    return path


def _download(name: str, revision: str | None, needed: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
    from huggingface_hub.utils.tqdm import tqdm

    bars = ExitStack()

    class Progress(tqdm):
        """Shows only if there is something to wait for, and is gone afterwards."""

        monitor_interval = 0  # Or tqdm leaves a thread behind.

        def __init__(self, *args: Any, **options: Any) -> None:
            tqdm.__init__(self, *args, **options | {"delay": 0.5, "leave": False})
            bars.callback(self.close)

    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=needed, ignore_patterns=["*/*"], tqdm_class=Progress
            )
        )
    except HFValidationError:
        raise ModelError(f"model {name!r} is not a folder, nor a hub name like {CPU_MODEL!r}") from None
    except RevisionNotFoundError:
        raise ModelError(f"model {name!r} has no revision {revision!r}") from None
    except RepositoryNotFoundError:
        raise ModelError(
            f"model {name!r} is not a folder, and the Hugging Face Hub has no such model that you may read; "
            "check the spelling, or log in with `hf auth login` if it is private or gated"
        ) from None
    except Exception as error:
        reason = " ".join(str(error).split())
        raise ModelError(f"model {name!r} is not a folder, and can't be downloaded: {reason}") from error
    finally:
        bars.close()
