"""Models from the Hugging Face Hub. One that is on this disk is used as it is, and the Hub is not asked."""

import json
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import HfApi, constants, errors, get_cached_repo_tree, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from maskloop import limits
from maskloop.engine.model.files import missing_weights, reason
from maskloop.errors import ModelError
from maskloop.sizing.model.weights import FILES as WEIGHTS

CONFIG = ["config.json"]
_TOKENS = ["tokenizer*", "special_tokens_map.json", "added_tokens.json"]
TOKENIZER = [*CONFIG, "generation_config.json", "chat_template.*", *_TOKENS]
MODEL = [*TOKENIZER, "hf_quant_config.json", "*processor_config.json", WEIGHTS]
"""The files that each use reads, if the repository has them. With fewer, a model could load and behave differently."""

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]
_VOCABULARIES = ["tokenizer.json", "tokenizer.model", "vocab.json"]


def fetch(name: str, revision: str | None, needed: list[str]) -> Path:
    """A folder with the `needed` files. Downloads show progress bars on standard error. Raises `ModelError`."""
    revision, absent = revision or "main", None
    try:
        with suppress(errors.LocalEntryNotFoundError):
            # Asking for no files finds the folder, however little it holds.
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True))
            if not (absent := _missing(name, revision, folder, needed)):
                return folder
        return _download(name, revision, needed if needed == CONFIG else _SMALL_FILES + [WEIGHTS] * (WEIGHTS in needed))
    except errors.HFValidationError:
        raise ModelError(f"model {name!r:.200} is not a folder, nor a hub name like 'owner/model'") from None
    except errors.RevisionNotFoundError:
        raise ModelError(f"model {name!r} has no revision {revision!r}") from None
    except errors.GatedRepoError:
        raise ModelError(
            f"model {name!r} is gated; accept its terms on its page on the Hub, and log in with `hf auth login`"
        ) from None
    except errors.RepositoryNotFoundError:
        raise ModelError(
            f"model {name!r} is not a folder, and the Hugging Face Hub has no such model that you may read; "
            "check the spelling, or log in with `hf auth login` if it is private or gated"
        ) from None
    except Exception as error:
        state = f"is cached without {absent}" if absent else "is not a folder"
        raise ModelError(f"model {name!r} {state}, and can't be downloaded: {_cause(error)}") from error


def _missing(name: str, revision: str, folder: Path, needed: list[str]) -> str | None:
    """A needed file that is not cached, going by the list of the repository's files that a download leaves."""
    try:
        listed = [Path(file.path) for file in get_cached_repo_tree(name, revision=revision)]
    except errors.CachedRepoTreeNotFoundError:
        return _missing_unlisted(folder, needed)
    fetched = [file for file in listed if len(file.parts) == 1 and any(map(file.match, [*_SMALL_FILES, WEIGHTS]))]
    return next((file.name for file in fetched if any(map(file.match, needed)) and not (folder / file).is_file()), None)


def _missing_unlisted(folder: Path, needed: list[str]) -> str | None:
    """Programs that fetch a file at a time, as transformers does, leave no list. So check what every model has."""
    for names in [CONFIG] if needed == CONFIG else [CONFIG, ["tokenizer_config.json"], _VOCABULARIES]:
        if not any((folder / name).is_file() for name in names):
            return names[0]
    return next(missing_weights(folder), None) if WEIGHTS in needed else None


def _download(name: str, revision: str, patterns: list[str]) -> Path:
    # A download's own first request has no timeout, so a Hub that never answers would hold it for ever.
    HfApi().model_info(name, revision=revision, timeout=limits.HUB_SECONDS)
    with ExitStack() as bars:

        class DownloadBar(tqdm):
            """A bar that shows only if there is something to wait for, and is gone afterwards."""

            monitor_interval = 0  # Otherwise tqdm leaves a thread behind.

            def __init__(self, *args: Any, **options: Any) -> None:
                tqdm.__init__(self, *args, **options | {"delay": 0.5, "leave": False})
                bars.callback(self.close)

        files: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": ["*/*"]}
        return Path(snapshot_download(name, revision=revision, tqdm_class=DownloadBar, **files))


def _cause(error: BaseException) -> str:
    """The client wraps the cause in errors whose texts are pages of request ids and advice about its own arguments."""
    hub = urlsplit(constants.ENDPOINT).netloc.rpartition("@")[2]
    inner: BaseException | None = error
    while inner:
        match inner:
            case errors.OfflineModeIsEnabled():
                return "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set; unset it"
            case errors.HfHubHTTPError(response=response):
                said = f" ({inner.server_message[: limits.REASON_CHARACTERS]!r})" if inner.server_message else ""
                return f"{hub} answered {response.status_code} {response.reason_phrase}{said}"
            case json.JSONDecodeError():
                return f"the answer from {hub} was not the Hub's; check HF_ENDPOINT and any proxy"
            case TimeoutError():
                return f"{hub} did not answer in time; check the network, or give a folder"
            # The disk's errors come up as they are, and the network's are wrapped.
            case OSError(errno=int()) if getattr(error, "errno", None) is None:
                return f"{hub} can't be reached ({reason(inner)}); check the network, or give a folder"
            case OSError(errno=int()):
                return f"{reason(inner)}; free some space or set HF_HOME to a folder that you may write"
        inner = inner.__cause__ or inner.__context__
    return reason(error)
