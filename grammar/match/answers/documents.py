"""Where the JSON documents of an answer begin: the answer itself, or the arguments of each call that it makes."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from maskloop.grammar.match.answers.scanning import Text
from maskloop.grammar.protocol import GrammarSpec
from maskloop.grammar.tools.formats import NUMBER
from maskloop.grammar.tools.offer import Offer


class Document(NamedTuple):
    start: int
    schema: GrammarSpec
    is_call: bool = False


class Documents:
    def __init__(self, spec: GrammarSpec) -> None:
        self.spec = spec
        self._offer = offer = Offer.of(spec) if spec.kind == "tools" else None
        self.notation = offer.form.notation if offer else None
        if offer:
            names = "|".join(map(re.escape, sorted(offer.tools, key=len, reverse=True)))
            after = r"\d+".join(map(re.escape, offer.form.after.split(NUMBER)))
            self._head = re.compile(f"{re.escape(offer.form.before)}({names}){after}".encode())

    def shape_begins(self, text: Text, end: int) -> int | None:
        """Where a reply that might have been free text stopped being so. None if it still is, and 0 for any other."""
        offer = self._offer
        if offer is None or offer.required or offer.output:
            return 0
        calls = self._calls(offer, text, end)
        return None if calls is None else calls + len(offer.form.trigger.encode())

    def find(self, text: Text, end: int, after: int) -> Document | None:
        """The next one, if it begins within `text[:end]`. `after` is the end of the last."""
        offer = self._offer
        if offer is None:
            return Document(0, self.spec) if self.spec.kind == "schema" and not after else None
        trigger, answer = offer.form.trigger.encode(), offer.form.answer.encode()
        if (calls := self._calls(offer, text, end)) is None:
            is_answer = text.startswith(answer, 0, end) and not trigger.startswith(text[: min(len(trigger), end)])
            return Document(len(answer), offer.output) if offer.output and is_answer and not after else None
        head = None if offer.form.notation else self._head.search(text, max(after, calls), end)
        return head and Document(head.end(), offer.tools[head[1].decode()], is_call=True)

    def calls_in_notation(self, text: Text) -> Iterator[Document]:
        """Where the arguments of each call begin, if they are not written as JSON."""
        offer = self._offer
        if offer and self.notation and (calls := self._calls(offer, text, len(text))) is not None:
            heads = self._head.finditer(text, calls)
            yield from (Document(head.end(), offer.tools[head[1].decode()], is_call=True) for head in heads)

    @staticmethod
    def _calls(offer: Offer, text: Text, end: int) -> int | None:
        """Where they begin, if they have."""
        calls = text.find(offer.form.trigger.encode(), 0, end)
        return None if calls < 0 or (not offer.talks_first and text[:calls].strip(b" \n")) else calls
