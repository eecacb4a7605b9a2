"""Says in one line why a model can't be loaded: from what is wrong with its files, or else from the library's error."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from maskloop import limits
from maskloop.sizing.model.weights import FILES as WEIGHTS

_SHARD = re.compile(r"model-\d+-of-(\d+)\.safetensors")
_LFS_POINTER = b"version https://git-lfs."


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
