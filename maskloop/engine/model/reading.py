"""Reads a model's tokenizer with mlx-lm and transformers, in a child process.

transformers may rebuild or patch what tokenizer.json says, so only its own loader gives the right tokens. That loader
imports torch unless torch is hidden, and hiding it would break transformers for the rest of the program. So a child
hides it, reads the tokenizer while the weights load, writes down the result, and ends.

Whatever the child can't write down exactly, or fails to read, is read again in the program, which gets any error.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec, module_from_spec
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import IO, Any

import maskloop.engine.backends.mlx.prelude  # noqa: F401

# isort: split
import tokenizers
from transformers.tokenization_utils_base import PreTrainedTokenizerBase

from maskloop import limits
from maskloop.engine.backends.mlx.internals import renders_with_jinja
from maskloop.images import vision
from maskloop.process import open_files

_LOADER = "transformers.models.auto.tokenization_auto"
_BOOT = (
    "import gc, sys; gc.disable(); sys.path[:] = sys.argv[3:]; sys.modules['torch'] = None; "
    "from maskloop.engine.model.reading import write_down; write_down(*sys.argv[1:3])"
)


class CopiedTokenizer:
    """As much of mlx-lm's tokenizer as maskloop uses, made from what the child wrote."""

    def __init__(self, backend: tokenizers.Tokenizer, facts: dict[str, Any]) -> None:
        self.backend_tokenizer = backend
        self.eos_token_ids = set(facts["eos_token_ids"])
        self.bos_token = facts["bos_token"]
        self.chat_template = facts["chat_template"]
        self.has_chat_template = self.chat_template is not None
        self._variables = facts["special_tokens"] | {"enable_thinking": facts["has_thinking"]}
        self._renderer = PreTrainedTokenizerBase()
        self._renderer.chat_template = self.chat_template

    def get_vocab(self) -> dict[str, int]:
        return dict(self.backend_tokenizer.get_vocab())

    def apply_chat_template(self, messages: list[Any], **settings: Any) -> Any:
        return self._renderer.apply_chat_template(messages, **self._variables | settings)


@contextmanager
def reading(folder: Path, eos_token_ids: int | list[int] | None) -> Iterator[Callable[[], Any]]:
    """Starts to read, and gives a call that waits for the tokenizer. Leaving the block ends the child."""
    with ExitStack() as stack:
        started: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None
        # A program that has the loader has paid for it already, and may have registered tokenizers with it.
        if _LOADER not in sys.modules:
            with suppress(OSError):
                started = stack.enter_context(_child(folder, eos_token_ids))

        def result() -> Any:
            copied = _copy(*started) if started else None
            return _read(folder, eos_token_ids) if copied is None else copied

        yield result


@contextmanager
def _child(folder: Path, eos_token_ids: object) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    """The child writes to a file, since a full pipe would keep it and its memory until the weights had loaded."""
    command = [sys.executable, "-P", "-c", _BOOT, str(folder), json.dumps(eos_token_ids), *map(str, sys.path)]
    with (
        tempfile.TemporaryFile() as written,
        # In a process group of its own, it is spared a Ctrl-C that is meant for the program.
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=written, stderr=subprocess.DEVNULL, process_group=0
        ) as child,
    ):
        try:
            yield child, written
        finally:
            child.kill()


def _copy(child: subprocess.Popen[bytes], written: IO[bytes]) -> CopiedTokenizer | None:
    """The child is judged by what it wrote, because a program that ignores SIGCHLD gets no exit status."""
    try:
        child.wait(limits.TOKENIZER_SECONDS)
        written.seek(0)
        facts, backend = json.loads(written.readline()), tokenizers.Tokenizer.from_buffer(written.read())
    except (subprocess.TimeoutExpired, ValueError):
        return None
    if facts["ids"] != _ids(backend):
        return None
    for name, level, message in facts["logs"]:
        logging.getLogger(name).log(level, message)
    return CopiedTokenizer(backend, facts)


def write_down(folder: str, eos_token_ids: str) -> None:
    """The child's work. It writes a line of facts, and then the tokenizer as transformers left it."""
    written = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A library that prints must not spoil the file.
    logging.getLogger("transformers").addHandler(logs := BufferingHandler(sys.maxsize))
    # This package's own code only lists its thousands of files, which takes a quarter of the child's time.
    if models := find_spec("transformers.models"):
        sys.modules.setdefault(models.name, module_from_spec(models))
    inner = _read(Path(folder), json.loads(eos_token_ids))
    backend = inner.backend_tokenizer
    # Unigram's scores are floats, which may not come back from JSON to the last bit.
    if renders_with_jinja(inner) and isinstance(backend.model, tokenizers.models.BPE):
        facts = {
            "eos_token_ids": list(inner.eos_token_ids),
            "bos_token": inner.bos_token,
            "special_tokens": inner.special_tokens_map,
            "chat_template": inner.chat_template,
            "has_thinking": inner.has_thinking,
            "ids": _ids(backend),
            "logs": [(record.name, record.levelno, record.getMessage()) for record in logs.buffer],
        }
        written.write(f"{json.dumps(facts)}\n{backend.to_str()}".encode())
        written.flush()
    os._exit(0)  # The program is waiting, and there is nothing to tidy.


def _ids(backend: tokenizers.Tokenizer) -> list[Any]:
    """What saving and loading can change: pieces that share an id are lost, and added tokens are numbered afresh."""
    added = {token.content: id_ for id_, token in backend.get_added_tokens_decoder().items()}
    return [backend.get_vocab_size(with_added_tokens=False), added]


def _read(folder: Path, eos_token_ids: int | list[int] | None) -> Any:
    with open_files.only_raised():  # Importing mlx-lm sets the limit on open files, and raises if it may not.
        from mlx_lm.utils import load_tokenizer

    # Unless it is told, transformers asks on standard input whether to run a repository's code.
    return load_tokenizer(folder, {"trust_remote_code": False, **_processors_template(folder)}, eos_token_ids)


def _processors_template(folder: Path) -> dict[str, str]:
    """Idefics3's tokenizer may still have the template of the text model that it was made from."""
    if (family := vision.family_of(folder)) is None or (folder / "chat_template.jinja").exists():
        return {}
    if family not in ("idefics3", "smolvlm") and "chat_template" in vision.settings_in(folder, "tokenizer_config.json"):
        return {}
    template = vision.settings_in(folder, "chat_template.json").get("chat_template")
    return {"chat_template": template} if isinstance(template, str) else {}
