"""Reviews one answer as it grows, sends it back when it must, and narrows its masks from there on.

All that it decides is in the `Directions`, which the answer's row keeps. So another worker can take over at any point.
"""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from maskloop import limits
from maskloop.grammar.protocol import Directions, GrammarSpec, Mark, Review, ReviewRequest
from maskloop.grammar.steering import bans
from maskloop.grammar.steering.endings import Endings
from maskloop.grammar.steering.holding import Holding
from maskloop.grammar.steering.judge import Breach, Judge, Verdict
from maskloop.grammar.steering.parser import Parser, State
from maskloop.grammar.steering.spelling import Spelling
from maskloop.grammar.steering.valid_ending import witness


class Steerable(Protocol):
    """See `maskloop.grammar.compile.compiler.Grammar`."""

    @property
    def spec(self) -> GrammarSpec: ...

    @property
    def repairable(self) -> bool: ...

    @property
    def spelling(self) -> Spelling: ...

    @property
    def holding(self) -> Holding: ...

    def parser(self) -> Parser: ...

    def check(self, text: str) -> object: ...


class Reviewer:
    """A position is a number of `tokens`, which belong to the matcher. What is known of each is worked out lazily."""

    def __init__(self, grammar: Steerable, tokens: Sequence[int], stop_ids: Collection[int]) -> None:
        self._grammar = grammar
        self._tokens = tokens
        self._stop_ids = stop_ids
        self._judge = Judge(grammar.spec, grammar.check)
        self._course = Directions()
        self._room = 0
        self._text = bytearray()
        self._offsets = [0]
        self._states: list[State] = []
        self._verdicts = [Verdict()]

    def rolled_back(self) -> None:
        kept = len(self._tokens) + 1
        del self._offsets[kept:], self._states[kept:], self._verdicts[kept:]
        del self._text[self._offsets[-1] :]

    def shortest(self, room: int) -> int:
        """The tokens that closing needs for a whole answer. If that is over `room`, it looks harder."""
        start = self._parser.start
        if start.cost > limits.CLOSING_BYTES:
            return start.cost
        if self._grammar.repairable and (ending := self._valid_ending(0)) is not None:
            return len(ending)
        return self._endings.count(start) if self._endings.fits(start, room) else self._endings.search(start)

    def follow(self, directions: Directions, room: int) -> None:
        if directions.closes and room != self._room and not self._endings.fits(self._parser.start, room):
            self._endings.search(self._parser.start)
        self._course, self._room = directions, room

    def review(self, query: ReviewRequest, *, complete: bool) -> Review:
        """It must `follow` the query's course first. `complete` is what the matcher says."""
        now = len(self._tokens)
        directions, floor = self._course, max(now - query.unsettled, 0)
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
        if review is None and is_cut and not directions.closing:
            review = self._close(floor)
        held = self._held(now) if review is None and directions.streamed else None
        review = review or Review(self._course, complete=complete and closes, held=held)
        self._course = review.directions
        return review

    def narrow(self, mask: bytes | None) -> bytes | None:
        """A course that leaves no token is given up here, and the next review sees what comes of that."""
        if (wanted := self._wanted()) is None:
            return mask
        own = np.packbits(wanted, bitorder="little")
        both = np.zeros(-(-len(wanted) // 32) * 4, np.uint8)
        both[: len(own)] = own
        if mask is not None:
            both &= np.frombuffer(mask, np.uint8)
        return both.tobytes() if both.any() else mask

    def _wanted(self) -> NDArray[np.bool_] | None:
        directions, now = self._course, len(self._tokens)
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
            return bans.allowed(
                directions,
                self._tokens[directions.start] if now > directions.start else None,
                written,
                self._grammar.spelling,
                self._stop_ids,
            )
        return None

    def _first_closable(self) -> int | None:
        """Free text beside tools has no shape to finish. Nor may a call that can't be finished turn back into text."""
        end = self._offset(len(self._tokens))
        if (offset := self._judge.documents.shape_begins(self._text, end)) is None:
            return None
        first = bisect_left(self._offsets, offset)
        return first if not first or any(map(self._fits, range(first, len(self._tokens) + 1))) else None

    def _give_up(self) -> Review | None:
        """An answer that can't be repaired ends as soon as the masks allow. The final check then names its fault."""
        now = len(self._tokens)
        self._course = self._course._replace(judging=False)
        state, text = self._state(now), bytearray()
        while 0 < state.cost <= min(self._room - now, limits.CLOSING_BYTES) and state.cheapest is not None:
            text.append(state.cheapest)
            state = state.after(state.cheapest)
        if state.cost or (ending := self._grammar.spelling.spell(bytes(text))) is None:
            return None
        return Review(self._course._replace(start=now, closing=True, ending=tuple(ending)))

    def _close(self, floor: int) -> Review:
        """Back to the last position that leaves room for an ending."""
        now = len(self._tokens)
        start = next((at for at in range(now - 1, floor, -1) if self._fits(at)), floor)
        directions = self._course._replace(start=start, closing=True)
        return Review(directions, now - start, mark=Mark(self._offset(start), "closing"))

    def _force_ending(self, position: int, floor: int) -> Review | None:
        """Back to the last position with room for an ending that the judge passes. Failures lengthen the strides."""
        stride = 1.0
        while position >= floor:
            if position == floor or self._fits(position):
                ending = self._valid_ending(position)
                if ending is not None and position + len(ending) <= self._room:
                    directions = self._course._replace(
                        start=position, closing=True, ending=tuple(ending), judging=False
                    )
                    return Review(
                        directions, len(self._tokens) - position, mark=Mark(self._offset(position), "closing")
                    )
                stride *= 4 if ending is None else 1.05
            position = max(position - int(stride), floor) if position > floor else -1
        self._course = self._course._replace(judging=False)
        return None

    def _repair(self, at: int, breach: Breach, floor: int) -> Review | None:
        directions, text = self._course, bytes(self._text)
        base = text[: self._offsets[directions.start]]
        forbidden = bans.Bans(text, breach, {base + rest for rest in directions.dead}, self._state_within)
        if not (onward := forbidden.add_breach()):
            self._course = directions._replace(repairs=0)
            return None
        kept, way_out = onward
        if (
            way_out
            and min(directions.repairs / limits.REPAIRS, directions.spare / limits.REPAIR_TOKENS) <= limits.LAST_REPAIRS
        ):
            kept, way_out = way_out, None
        shared = len(os.path.commonprefix([kept, text]))  # noqa: RUF071
        fork = len(way_out) - 1 if way_out else shared
        if (start := self._token_at(fork)) < floor:  # A stream has sent that much.
            self._course = directions._replace(repairs=0)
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
        blamed = {
            self._token_at(at) - start for at in bans.choices(self._state_within(fork), text, fork, forbidden.last)
        }
        mark = Mark(min(fork, breach.start), "repair")
        return Review(directions, len(self._tokens) - start, tuple(sorted(blamed)), mark)

    def _held(self, now: int) -> int | None:
        """The last tokens that a stream must keep back, or None for all that it has not yet sent."""
        if self._course.closes and not self._can_close(now):
            return None
        if not (self._judging and self._course.repairs and now):
            return 0
        offset = self._judge.held_from(self._verdicts[-1], self._text, self._grammar.holding)
        return 0 if offset is None or offset >= self._offset(now) else now - self._token_at(offset)

    def _can_close(self, position: int) -> bool:
        """An answer that is in breach will fail whatever follows, so nothing is gained by holding it back."""
        if self._course.ending is not None:
            return True
        if not self._fits(position):
            return False
        left = self._room - position
        if (
            not self._judging
            or self._verdicts[-1].breach
            or left > limits.AMPLE_ROOM * (self._state(position).cost + 1)
        ):
            return True
        ending = self._valid_ending(position)
        return ending is not None and len(ending) <= left

    def _fits(self, position: int) -> bool:
        return self._endings.fits(self._state(position), self._room - position)

    def _valid_ending(self, position: int) -> list[int] | None:
        text = witness(
            self._judge, self._text[: self._offset(position)], self._state(position), self._verdicts[position]
        )
        return None if text is None else self._grammar.spelling.spell(text)

    def _first_breach(self, *, final: bool) -> tuple[int, Breach | None]:
        """And the position where it showed, or else the last. No verdict is kept past a breach."""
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
        return self._grammar.repairable and self._course.judging

    def _offset(self, position: int) -> int:
        """Of the end of so many tokens, in the text."""
        for token in self._tokens[len(self._offsets) - 1 :]:
            self._text += self._piece(token)
            self._offsets.append(len(self._text))
        return self._offsets[position]

    def _token_at(self, offset: int) -> int:
        """The index of the token that holds this byte, or of the last."""
        return min(bisect_right(self._offsets, offset), len(self._tokens)) - 1

    def _state(self, position: int) -> State:
        states = self._states = self._states or [self._parser.start]
        for token in self._tokens[len(states) - 1 : position]:
            states.append(states[-1].after_token(token, self._piece(token)))
        return states[position]

    def _state_within(self, offset: int) -> State:
        position = bisect_right(self._offsets, offset) - 1
        return self._state(position).after_text(self._text[self._offsets[position] : offset])

    def _piece(self, token: int) -> bytes:
        return b"" if token in self._stop_ids else self._grammar.spelling.pieces[token]

    @cached_property
    def _parser(self) -> Parser:
        return self._grammar.parser()

    @cached_property
    def _endings(self) -> Endings:
        return Endings(self._parser, self._grammar.spelling)
