"""A short hash of a model's files, which is the same for every copy of them. Records store it, so it never changes."""

import hashlib
import os
from pathlib import Path

from maskloop import limits
from maskloop.errors import ModelError

# Fingerprints are stored, so this pattern must not follow a change in what the loader reads.
WEIGHTS = "model*.safetensors"
_MODEL_FILES = ("config.json", "generation_config.json", "tokenizer*.json", "chat_template.jinja", WEIGHTS)
_ADAPTER_FILES = ("adapter_config.json", "adapters.safetensors")
_LENGTH = 24


def fingerprint(folder: Path, adapter: Path | None = None) -> str:
    """Raises `ModelError`."""
    files = [file for pattern in _MODEL_FILES for file in sorted(folder.glob(pattern))]
    files += [file for name in _ADAPTER_FILES for file in adapter.glob(name)] if adapter else []
    digest = hashlib.sha256()
    for path in files:
        try:
            with path.open("rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                digest.update(b"%b %d " % (os.fsencode(path.name), size))
                stride = limits.FINGERPRINT_STRIDE_BYTES
                sample = stride if size <= limits.FINGERPRINT_WHOLE_BYTES else limits.FINGERPRINT_SAMPLE_BYTES
                for start in range(0, size, stride):
                    digest.update(os.pread(file.fileno(), sample, start))
        except OSError as error:
            raise ModelError(f"can't read {path}: {error.strerror}") from None
    return digest.hexdigest()[:_LENGTH]
