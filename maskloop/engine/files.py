"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import mlx.core as mx
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from maskloop.errors import ModelError

CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPU_MODEL = "mlx-community/Qwen3-4B-Instruct-2507-4bit"

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]
_WEIGHTS = "model*.safetensors"


def on_gpu() -> bool:
    return mx.default_device().type == mx.gpu


def default_model() -> str:
    return GPU_MODEL if on_gpu() else CPU_MODEL


def locate(model: str | os.PathLike[str], revision: str | None = None, *, weights: bool = True) -> Path:
    """The model's folder. Downloads what is missing, with progress bars on standard error."""
    name = os.fspath(model)
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        if revision is not None:
            raise ModelError(f"{name!r} is a folder, so it has no revision {revision!r}")
    elif folder.is_file():
        raise ModelError(f"{name!r} is a file; give the folder that holds config.json and the safetensors weights")
    else:
        folder = _download(name, revision, _SMALL_FILES + [_WEIGHTS] * weights)
    if not (folder / "config.json").is_file():
        raise ModelError(f"model {name!r} has no config.json")
    if weights and not any(folder.glob(_WEIGHTS)):
        raise ModelError(f"model {name!r} has no weights in model*.safetensors; GGUF and .bin files can't be read")
    return folder


def _download(name: str, revision: str | None, needed: list[str]) -> Path:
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
