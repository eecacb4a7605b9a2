"""Which keys of a line are read, which are the user's own, and which look like a setting that would be lost."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from maskloop import limits
from maskloop.cli.batch.progress import remark
from maskloop.cli.flags import CONSTRAINT_KINDS
from maskloop.errors import ArgumentError
from maskloop.runtime.intake.options import Options

_READ_IF: dict[str, Callable[[object], bool]] = {
    "cache_salt": lambda value: isinstance(value, str),
    "confidence": lambda value: isinstance(value, bool),
    "on_limit": lambda value: value in ("cut", "close"),
}
"""Keys that are options only with such a value. Otherwise they are the user's own columns, as are similar names."""

_AT_TIMES = ("source", "image_detail")
"""Many data sets have a column "source", so that is an option only in a request that has something to quote. The other
is one only beside "images"."""

_READ = ("id", "prompt", "messages", *CONSTRAINT_KINDS, *(Options.__annotations__.keys() - {*_READ_IF, *_AT_TIMES}))

_ENVELOPE = ("custom_id", "id", "method", "url", "body")
"""The keys of a line for OpenAI's Batch API."""

_OTHER_SERVERS_KEYS = {
    'use "schema" or "json"': "response_format json_schema guided_json output_schema response_schema",
    'use "schema", "regex" or "choice"': "structured_outputs guided_decoding",
    'use "regex"': "guided_regex",
    'use "choice"': "guided_choice",
    'use "gbnf" or "lark"': "grammar guided_grammar ebnf",
    'use "max_tokens"': "max_completion_tokens max_new_tokens max_output_tokens num_predict n_predict",
    'use "stop"': "stop_sequences stop_strings stop_token_ids",
    'use "system"': "system_prompt system_message instructions",
    'use "temperature"': "temp do_sample",
    'use "repetition_penalty"': "repeat_penalty",
    'use "logprobs"': "top_logprobs",
    'use "tools" and "tool_choice"': "functions function_call",
    'use "think"': "reasoning_effort enable_thinking thinking_budget",
    "repeat the line with other seeds": "n best_of num_return_sequences",
    "put what it holds at the top of the line": "body extra_body params sampling_params generation_config",
    "it is not supported": "min_tokens ignore_eos typical_p mirostat bad_words num_beams",
    'use "images"': "images",
}
_ADVICE = {key: advice for advice, keys in _OTHER_SERVERS_KEYS.items() for key in keys.split()}

_ADVICE_FOR_OBJECTS = {
    "output": 'use "schema"',
    "format": 'use "schema" or "json"',
    "reasoning": 'use "think"',
    "thinking": 'use "think"',
    "options": "put what it holds at the top of the line",
}
"""These keys are also common names for columns, so they count as settings only when they hold an object."""


class LineKeys:
    def __init__(self, ignored: Iterable[str], model: str | None) -> None:
        self._ignored = frozenset(ignored)
        self._model = model
        self._named: set[str] = set()

    def present(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in row.items() if value is not None and key not in self._ignored}

    def is_envelope(self, row: Mapping[str, Any]) -> bool:
        """Whether the line is one for OpenAI's Batch API. Beside a prompt, those keys are columns."""
        keys = self.present(row).keys()
        return not keys & {"prompt", "messages"} and len(keys & {"custom_id", "method", "url", "body"}) > 1

    def read(self, row: Mapping[str, Any], *, has_quotes: bool) -> dict[str, Any]:
        """The members that make the request. Raises `ArgumentError` for a key that looks like a setting but isn't."""
        members = self.present(row)
        apply = zip(_AT_TIMES, (has_quotes, "images" in members), strict=True)
        at_times = {key: members.pop(key) for key, applies in apply if applies and key in members}
        for key, value in members.items():
            if not _is_read(key, value) and (key, value) != ("model", self._model):
                self._pass_over(key, _advice(key, value, members))
        return {key: value for key, value in members.items() if _is_read(key, value)} | at_times

    def read_envelope(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """As `read`. A file that was written for another service names that one's model, which is no fault."""
        members = self.present(row)
        for key, value in members.items():
            if key not in _ENVELOPE:
                is_setting = key != "model" and (_is_read(key, value) or _advice(key, value, members))
                self._pass_over(key, 'give the setting in "body"' if is_setting else None)
        model = body.get("model") if isinstance(body := members.get("body"), dict) else None
        if model and model != self._model:
            self._note(f"Note: lines that name the model {model!r:.60} are answered by the one that --model gives.")
        return members

    def _pass_over(self, key: str, advice: str | None) -> None:
        if advice:
            way_out = f"{advice}, or add --ignore {key} if it is your own"
            raise ArgumentError(f'the key "{key}" would have no effect; {way_out}')
        self._note(f'Note: the key "{key:.60}" is not part of a request, so it is ignored.')

    def _note(self, note: str) -> None:
        if note not in self._named and len(self._named) < limits.BATCH_REMARKS:
            self._named.add(note)
            remark(note)


def _is_read(key: str, value: object) -> bool:
    return _READ_IF[key](value) if key in _READ_IF else key in _READ


def _advice(key: str, value: object, row: Mapping[str, Any]) -> str | None:
    if key == "model":
        return "a batch has one model, so give the same name to --model"
    if key in _ADVICE_FOR_OBJECTS and (isinstance(value, dict) or value is True or (key, value) == ("format", "json")):
        return _ADVICE_FOR_OBJECTS[key]
    spelling = re.sub(r"(?<=[a-z])(?=[A-Z])|[-\s]+", "_", key[:60].strip()).lower()  # The key in snake case.
    if advice := _ADVICE.get(spelling):
        return advice
    meant = _meant(spelling)
    return f'use "{meant}"' if meant and meant not in row else None


@lru_cache(1024)
def _meant(spelling: str) -> str | None:
    """The known key that this is one typo away from. Names such as "schema_id", "uid" and "image" are columns."""
    near = [name for name in _READ if name != "images" and abs(len(name) - len(spelling)) <= (name != "id")]
    return next(iter(difflib.get_close_matches(spelling, near, n=1, cutoff=0.8)), None)
