"""Tells what a model says from the calls that it makes, as the text comes. The grammar has admitted that text."""

import json
import re
from collections.abc import Iterator, Sequence

from maskloop.grammar.tools.offer import Offer
from maskloop.types import CallPiece, ToolCall, call_id

_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)


class Speech:
    """Splits a reply in two: what is said, and then the text of its calls."""

    def __init__(self, offer: Offer) -> None:
        self._offer = offer
        self._held = ""
        self._has_spoken = False
        self._calling = False

    def feed(self, text: str, *, final: bool = False) -> tuple[str, str]:
        """Returns the new speech and the new text of calls. Whitespace around a call or before free text is dropped."""
        form, triggers, anywhere = self._offer.form, self._offer.triggers, self._offer.talks_first
        if self._calling:
            return "", text
        if self._has_spoken and not anywhere:
            return text, ""
        held = self._held + text
        start = len(held) - len(held.lstrip(" \n"))
        at = held.find(form.trigger) if anywhere else start if held.startswith(triggers, start) else -1
        if at >= 0:
            self._calling, said, end = True, held[:at].rstrip(), at
        elif final:
            said, end = "" if self._offer.required else held, len(held)
        elif anywhere:
            last = range(max(len(held) - len(form.trigger), 0), len(held) + 1)
            partial = next(at for at in last if form.trigger.startswith(held[at:]))
            said = held[:partial].rstrip()
            end = len(said)
        else:
            undecided = any(each.startswith(held[start:]) for each in triggers) or form.answer.startswith(held)
            said, end = ("", 0) if undecided else (held, len(held))
        if said and not self._has_spoken:
            said = "" if form.answer.startswith(said) else said.removeprefix(form.answer)
            said, self._has_spoken = said if self._offer.output else said.lstrip(), True
        self._held = held[end:]
        return said, self._held if self._calling else ""


class Reader:
    """Streams a reply's calls. Arguments in JSON pass on as they come, and others come whole once they are checked."""

    def __init__(self, offer: Offer) -> None:
        self._form = offer.form
        self._head = re.compile(offer.head + r"(?=\{)")
        self._speech = Speech(offer)
        self._calls: list[tuple[str, str]] = []
        self._unread = ""
        self._depth: int | None = None
        """The depth of braces inside a call's arguments, or None between calls."""
        self._in_string = False

    def feed(self, text: str) -> tuple[str, Sequence[CallPiece]]:
        said, calls = self._speech.feed(text)
        if self._form.notation:
            return said, ()
        self._unread += calls
        return said, tuple(self._pieces())

    def finish(self, calls: Sequence[ToolCall]) -> tuple[str, Sequence[CallPiece]]:
        """Returns the speech that was held back, and the checked `calls` unless they have been streamed already."""
        whole = (
            CallPiece(index=index, id=call.id, name=call.name, arguments=json.dumps(call.arguments, ensure_ascii=False))
            for index, call in enumerate(calls)
        )
        return self._speech.feed("", final=True)[0], tuple(whole) if self._form.notation else ()

    def _pieces(self) -> Iterator[CallPiece]:
        while self._unread:
            if self._depth is None:
                if not (head := self._head.search(self._unread)):
                    return
                self._calls.append((call_id(), head[1]))
                self._unread, self._depth = self._unread[head.end() :], 0
            end = self._scan()
            arguments, self._unread = self._unread[:end], self._unread[end:]
            (id_, name), index = self._calls[-1], len(self._calls) - 1
            yield CallPiece(index=index, id=id_, name=name, arguments=arguments)
            if self._depth is not None:
                return

    def _scan(self) -> int:
        """How much of the unread text belongs to the arguments. Half an escape waits for its other half."""
        assert self._depth is not None
        for mark in _STRUCTURE.finditer(self._unread):
            if mark[0] == "\\":
                return mark.start()
            self._in_string ^= mark[0] == '"'
            if not self._in_string and mark[0] in "{}":
                self._depth += 1 if mark[0] == "{" else -1
                if not self._depth:
                    self._depth = None
                    return mark.end()
        return len(self._unread)
