"""Quotes: where the model would leave the source, the piece of the source that it means is written for it.

Masks alone would take the likeliest token that the source has next, and so cut the quote short, or copy some other
phrase. Instead the model finishes its string with no mask. If the source says nearly the same, that piece is the value.
If it doesn't, the model had nothing to quote, and the value is `null`, or its list ends, where that is allowed.
"""

import codecs
import json
import re
from collections.abc import Iterator

from maskloop import limits
from maskloop.grammar.match.quotes.source import escaped
from maskloop.grammar.steering.in_engine import respelling
from maskloop.grammar.steering.in_engine.alignment import nearest
from maskloop.grammar.steering.in_engine.context import AnswerContext, Ids
from maskloop.grammar.steering.in_engine.free_strings import closing_quote
from maskloop.grammar.steering.in_engine.inquiry import Inquiry, Path, Reconsidering, Revision, WrittenText
from maskloop.grammar.steering.in_engine.respelling import Picks
from maskloop.grammar.steering.in_engine.value import Value

_NOTHING = re.compile(
    r"\W*(?:n/?a|none|null|nil|unknown|unspecified|(?:not|no \w[\w ]*?) "
    r"(?:applicable|available|found|given|known|mentioned|provided|specified|stated)\b.*)?\W*",
    re.IGNORECASE | re.DOTALL,
)
_ESCAPE = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]')
_UNFINISHED_ESCAPE = re.compile(rb"((?:[^\\]|\\u....|\\[^u])*+).*", re.DOTALL)
_EDGES = " .,;:"


def requote(context: AnswerContext, value: Value, path: Path) -> Inquiry[tuple[Picks, bool] | None]:
    """The picks for the value that comes nearest to the string that the path begins, and whether it says the same."""
    written, source = value.tree.root.text, context.spec.source
    assert source is not None
    room = min(len(path) + limits.OWN_QUOTE_TOKENS, context.spec.reach - value.start)

    def goes_on(tokens: Path) -> bool:
        body = (written + context.text(tokens)).partition(b'"')[2]
        return len(tokens) < room and bool(context.piece(tokens[-1])) and closing_quote(body) is None

    path = yield from context.read_ahead(value.start, path, written, goes_on)
    lead, body = value.taken.text.partition(b'"')[0], (written + context.text(path)).partition(b'"')[2]
    end = closing_quote(body)
    said, kept = _decoded(body[:end]), _decoded(written.partition(b'"')[2])
    closers = context.classes.quotes if end is not None or not context.piece(path[-1]) else None
    pieces: list[str | None] = []

    def texts() -> Iterator[tuple[bytes, Ids | None]]:
        """It is read where the masks are asked, which keeps the search of the source off the model's thread."""
        near = nearest(said[len(kept) :], source, kept)
        is_nothing = not kept and _NOTHING.fullmatch(said)
        for piece in [*near, kept] if kept else [None, *near] if is_nothing else [*near, None]:
            text = lead + (b"null" if piece is None else b'"' + escaped(piece))
            if text.startswith(written):
                pieces.append(piece)
                yield text[len(written) :], context.classes.quotes if piece == kept else closers if piece else None

    if not (found := (yield from respelling.spell(context, value.start, texts()))):
        return None
    if (piece := pieces[found[0]]) is None:
        return found[1], bool(_NOTHING.fullmatch(said))
    short, long = sorted((" ".join(text.strip(_EDGES).split()) for text in (piece, said)), key=len)
    return found[1], long.startswith(short) if closers is None else long == short


def end_list(context: AnswerContext, written: WrittenText, value: Value) -> Reconsidering:
    """A revision that ends a list in place of the item that the value began, if all of that item is still unsent."""
    opening = written.offsets[value.start] - len(value.tree.root.text)
    before = written.between(0, opening).rstrip()
    if not (value.slot.in_array and before.endswith((b"[", b","))):
        return None
    if (keep := written.token_at(len(before) - 1)) < written.floor:
        return None
    kept = before[written.offsets[keep] :].removesuffix(b",")
    if not (found := (yield from respelling.spell(context, keep, [(kept + b"]", None)]))):
        return None
    return Revision(keep, found[1], mark=written.offsets[keep] + len(kept))


def _decoded(body: bytes) -> str:
    """The text of a string's body, which may have bare line breaks, and may end inside a character or an escape."""
    whole = found[1] if (found := _UNFINISHED_ESCAPE.fullmatch(body)) else body
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(whole)
    return _ESCAPE.sub(lambda escape: json.loads(f'"{escape[0]}"'), text)
