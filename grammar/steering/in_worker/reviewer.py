"""Reviews one answer as it grows, sends it back when it must, and narrows its masks from there on.

A review asks two things. Has a finished value broken a rule? Then the answer goes back to that value, with a ban on it
(repair). Has the answer met its token limit unfinished? Then it goes back to the last position that leaves room for an
ending (closing). If closing meets a broken rule, or repair fails, a valid ending is dictated.

Every decision is in the `Directions`, which the engine keeps. So another worker can take over at any point.
"""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from maskloop import limits
from maskloop.grammar.match.parser import Parser, ParserState
from maskloop.grammar.protocol import Directions, Mark, Review, ReviewRequest
from maskloop.grammar.steering.in_worker import repair
from maskloop.grammar.steering.in_worker.endings import Endings
from maskloop.grammar.steering.in_worker.judge import Breach, Judge, Verdict

if TYPE_CHECKING:
    from maskloop.grammar.compile.compiler import LoadedGrammar


class Reviewer:
    """It shares the matcher's list of `tokens`, and reads them lazily. A *position* here is a number of tokens."""

    def __init__(
        self, grammar: "LoadedGrammar", tokens: Sequence[int], stop_ids: Collection[int], source: str | None
    ) -> None:
        self._grammar = grammar
        self._source = source
        self._tokens = tokens
        self._stop_ids = stop_ids
        self._judge = Judge(grammar.spec, partial(grammar.check, source=source), source)
        self._directions = Directions()
        self._room = 0
        self._text = bytearray()
        self._offsets = [0]
        self._states: list[ParserState] = []
        self._verdicts = [Verdict()]

    def rolled_back(self) -> None:
        kept = len(self._tokens) + 1
        del self._offsets[kept:], self._states[kept:], self._verdicts[kept:]
        del self._text[self._offsets[-1] :]

    def shortest(self, room: int) -> int:
        """The fewest tokens that end the answer, after those that it has."""
        now = len(self._tokens)
        start = self._state(now)
        if start.cost > limits.CLOSING_BYTES:
            return start.cost
        may_be_repaired = self._grammar.repairable and not self._first_breach(final=False)[1]
        if may_be_repaired and (ending := self._valid_ending(now)) is not None:
            return len(ending)
        return self._endings.count(start) if self._endings.fits(start, room) else self._endings.search(start)

    def follow(self, directions: Directions, room: int) -> None:
        if directions.closes and room != self._room and not self._endings.fits(self._parser.start, room):
            self._endings.search(self._parser.start)
        self._directions, self._room = directions, room

    def review(self, query: ReviewRequest, *, complete: bool) -> Review:
        """Call `follow` with the query's directions first. `complete` says whether the matcher could end here."""
        now = len(self._tokens)
        directions, floor = self._directions, max(now - query.unsettled, 0)
        at, breach = self._first_breach(final=query.final and complete)
        closes = directions.closes
        if closes and (query.final or breach):
            first = self._first_closable()
            closes, floor = first is not None, max(floor, first or 0)
        is_cut = closes and query.final and not complete
        is_cut_short = closes and not query.left and breach and not self._verdicts[at].breach
        review = None
        if (directions.closing and (breach or is_cut)) or is_cut_short:
            review = self._force_ending(at - 1, floor) if self._judging else None
        elif breach:
            if directions.repairs > 0 and directions.spare > 0:
                review = self._repair(at, breach, floor)
            if review is None and closes:
                review = self._force_ending(at - 1, floor)
            if review is None and not query.final:
                review = self._give_up()
        if review is None and is_cut and not directions.closing:  # Go back to the last position with room to end.
            review = self._close_from(next(filter(self._fits, range(now - 1, floor, -1)), floor))
        held = self._held(now) if review is None and directions.streamed else None
        review = review or Review(self._directions, complete=complete and closes, held=held)
        self._directions = review.directions
        return review

    def narrow(self, mask: bytes | None) -> bytes | None:
        """Apply the directions to a mask. If they would leave no token, keep the mask, for the next review to judge."""
        if (wanted := self._wanted()) is None:
            return mask
        own = np.packbits(wanted, bitorder="little")
        both = np.append(own, np.zeros(-len(own) % 4, np.uint8))  # A mask is made of whole 32-bit words.
        if mask is not None:
            both &= np.frombuffer(mask, np.uint8)
        return both.tobytes() if both.any() else mask

    def _wanted(self) -> NDArray[np.bool_] | None:
        directions, now = self._directions, len(self._tokens)
        if directions.ending is not None:
            wanted = np.zeros(len(self._grammar.spelling.pieces), bool)
            wanted[list(directions.ending[now - directions.start :][:1] or self._stop_ids)] = True
            return wanted
        if directions.closing:
            wanted = self._endings.fitting(self._state(now), self._room - now)
            wanted[list(self._stop_ids)] = True
            return wanted
        if directions.dead and self._offset(now) - self._offset(directions.start) < max(map(len, directions.dead)):
            written = bytes(self._text[self._offsets[directions.start] :])
            first = self._tokens[directions.start] if now > directions.start else None
            return repair.allowed(directions, first, written, self._grammar.spelling, self._stop_ids)
        return None

    def _first_closable(self) -> int | None:
        """The first position that closing may go back to, or None if it must not close. Free text beside tools has
        no shape to finish, and a call that can't be finished must not turn back into text."""
        end = self._offset(len(self._tokens))
        if (offset := self._judge.documents.shape_begins(self._text, end)) is None:
            return None
        first = bisect_left(self._offsets, offset)
        return first if not first or any(map(self._fits, range(first, len(self._tokens) + 1))) else None

    def _give_up(self) -> Review | None:
        """An answer that can't be repaired ends as soon as the masks allow. The final check then names its fault."""
        now = len(self._tokens)
        self._directions = self._directions._replace(judging=False)
        state, text = self._state(now), bytearray()
        while 0 < state.cost <= min(self._room - now, limits.CLOSING_BYTES) and state.cheapest is not None:
            text.append(state.cheapest)
            state = state.after(state.cheapest)
        if state.cost or (ending := self._grammar.spelling.spell(bytes(text))) is None:
            return None
        return Review(self._directions._replace(start=now, closing=True, ending=tuple(ending)))

    def _close_from(self, start: int) -> Review:
        directions = self._directions._replace(start=start, closing=True)
        return Review(directions, len(self._tokens) - start, mark=Mark(self._offset(start), "closing"))

    def _force_ending(self, position: int, floor: int) -> Review | None:
        """Go back to a position with room for a valid ending, and dictate that. Each failure lengthens the stride."""
        stride = 1.0
        while position >= floor:
            if position == floor or self._fits(position):
                ending = self._valid_ending(position)
                if ending is not None and position + len(ending) <= self._room:
                    self._directions = self._directions._replace(ending=tuple(ending), judging=False)
                    return self._close_from(position)
                stride *= 4 if ending is None else 1.05
            position = max(position - int(stride), floor) if position > floor else -1
        self._directions = self._directions._replace(judging=False)
        return None

    def _repair(self, at: int, breach: Breach, floor: int) -> Review | None:
        """Go back into the value in breach, which showed at position `at`, and ban it. None if that can't be done."""
        directions, text = self._directions, bytes(self._text)
        base = text[: self._offsets[directions.start]]
        forbidden = repair.Bans(text, breach, {base + rest for rest in directions.dead}, self._state_within)
        if not (onward := forbidden.add_breach()):
            self._directions = directions._replace(repairs=0)
            return None
        kept, way_out = onward
        share_left = min(directions.repairs / limits.REPAIRS, directions.spare / limits.REPAIR_TOKENS)
        if way_out and share_left <= limits.LAST_REPAIRS:
            kept, way_out = way_out, None
        shared = len(os.path.commonprefix([kept, text]))  # noqa: RUF071
        fork = len(way_out) - 1 if way_out else shared
        if (start := self._token_at(fork)) < floor:  # A stream has already sent that token.
            self._directions = directions._replace(repairs=0)
            return None
        base = text[: self._offsets[start]]
        directions = directions._replace(
            start=start,
            kept=kept[len(base) :],
            way_out=(self._tokens[start], way_out[len(base) :]) if way_out else None,
            dead=frozenset(each[len(base) :] for each in forbidden.dead if each.startswith(base)),
            repairs=directions.repairs - 1,
            spare=directions.spare - (at - start),
        )
        choices = repair.choices(self._state_within(fork), text, fork, forbidden.last)
        blamed = tuple(sorted({self._token_at(offset) - start for offset in choices}))
        return Review(directions, len(self._tokens) - start, blamed, Mark(min(fork, breach.start), "repair"))

    def _held(self, now: int) -> int | None:
        """How many of the last tokens a stream must hold back, or None for all that it has not yet sent."""
        if self._directions.closes and not self._can_close(now):
            return None
        if not (self._judging and self._directions.repairs and now):
            return 0
        offset = self._judge.held_from(self._verdicts[-1], self._text, self._grammar.holding)
        return 0 if offset is None or offset >= self._offset(now) else now - self._token_at(offset)

    def _can_close(self, position: int) -> bool:
        """Whether an ending fits from here. An answer in breach counts, since holding it back would gain nothing."""
        if self._directions.ending is not None:
            return True
        if not self._fits(position):
            return False
        left = self._room - position
        is_ample = left > limits.AMPLE_ROOM * (self._state(position).cost + 1)
        if is_ample or not self._judging or self._verdicts[-1].breach:
            return True
        ending = self._valid_ending(position)
        return ending is not None and len(ending) <= left

    def _fits(self, position: int) -> bool:
        return self._endings.fits(self._state(position), self._room - position)

    def _valid_ending(self, position: int) -> list[int] | None:
        before = self._text[: self._offset(position)]
        text = repair.valid_ending(self._judge, before, self._state(position), self._verdicts[position])
        return None if text is None else self._grammar.spelling.spell(text)

    def _first_breach(self, *, final: bool) -> tuple[int, Breach | None]:
        """The position at which the first breach showed, and the breach. With none, the last position and None."""
        if not self._judging:
            return len(self._tokens), None
        verdicts = self._verdicts
        while len(verdicts) <= len(self._tokens) and not verdicts[-1].breach:
            verdicts.append(self._judge.read(verdicts[-1], self._text, self._offset(len(verdicts))))
        at = len(verdicts) - 1
        verdict = self._judge.read(verdicts[at], self._text, self._offsets[at], final=True) if final else verdicts[at]
        return at, verdict.breach

    @property
    def _judging(self) -> bool:
        return self._grammar.repairable and self._directions.judging

    def _offset(self, position: int) -> int:
        """The offset in the text at which so many tokens end."""
        for token in self._tokens[len(self._offsets) - 1 :]:
            self._text += self._piece(token)
            self._offsets.append(len(self._text))
        return self._offsets[position]

    def _token_at(self, offset: int) -> int:
        """The index of the token that holds this byte, or of the last token if the byte is past the end."""
        return min(bisect_right(self._offsets, offset), len(self._tokens)) - 1

    def _state(self, position: int) -> ParserState:
        states = self._states = self._states or [self._parser.start]
        for token in self._tokens[len(states) - 1 : position]:
            states.append(states[-1].after_token(token, self._piece(token)))
        return states[position]

    def _state_within(self, offset: int) -> ParserState:
        position = bisect_right(self._offsets, offset) - 1
        return self._state(position).after_text(self._text[self._offsets[position] : offset])

    def _piece(self, token: int) -> bytes:
        return b"" if token in self._stop_ids else self._grammar.spelling.pieces[token]

    @cached_property
    def _parser(self) -> Parser:
        return self._grammar.parser(self._source)

    @cached_property
    def _endings(self) -> Endings:
        return Endings(self._parser, self._grammar.spelling)
