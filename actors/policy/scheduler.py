"""Which rows run in the next step, and with how many tokens. `memory` then cuts that to what fits."""

import bisect
import hashlib
import math
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from maskloop import limits
from maskloop.engine.protocol import Feed, Progress, RequestId
from maskloop.grammar.protocol import GrammarPending, SequenceSpec
from maskloop.images.tiles import ImageBytes

_WIDTH = array("Q").itemsize
_PICTURED = 1 << 63
"""No token's id has this bit."""


class History:
    """Tokens, packed so that long runs compare at the speed of memory. Histories in different scopes share none."""

    def __init__(self, tokens: Iterable[int] = (), scope: str = "") -> None:
        self._scope = scope
        self._packed = bytearray(array("Q", tokens))

    @classmethod
    def of(cls, spec: SequenceSpec) -> Self:
        """All tiles have the same placeholder, so here a tile's tokens are drawn from the hash of its pixels."""
        history = cls(spec.prompt, spec.scope)
        for tile in spec.tiles:
            drawn = array("Q", hashlib.shake_128(tile.key).digest((tile.end - tile.start) * _WIDTH))
            history._packed[tile.start * _WIDTH : tile.end * _WIDTH] = array("Q", (n | _PICTURED for n in drawn))
        return history

    def __len__(self) -> int:
        return len(self._packed) // _WIDTH

    def extend(self, tokens: Iterable[int]) -> None:
        self._packed += array("Q", tokens)

    def first(self, count: int) -> "History":
        start = History(scope=self._scope)
        start._packed = self._packed[: count * _WIDTH]
        return start

    def shared(self, other: "History", most: int) -> int:
        """How many tokens, up to `most`, both begin with."""
        if self._scope != other._scope:
            return 0
        with memoryview(self._packed) as own:
            lengths = range(1, min(len(self), most) + 1)
            return bisect.bisect(lengths, False, key=lambda n: not other._packed.startswith(own[: n * _WIDTH]))


@dataclass(frozen=True)
class Computed:
    """A cache that holds the first `length` tokens of `history`."""

    history: History
    length: int
    nbytes: int
    trims: bool

    def shared(self, other: History, most: int) -> int:
        return self.history.shared(other, min(self.length, most))

    def usable(self, shared: int) -> int:
        """How many of `shared` tokens a copy can start from. A cache that can't be cut gives all or nothing."""
        return shared if self.trims or shared == self.length else 0


class AwaitingRoom:
    """The row has no room in memory, and so no cache."""


class Following(NamedTuple):
    """The row has room, and waits to copy its first `tokens` from a `leader` that is computing the same ones."""

    leader: RequestId
    tokens: int


class Computing:
    """The row has room, and computes its own tokens."""


@dataclass
class BatchRow:
    """What the policies know of a request in the batch. The engine holds the rest."""

    history: History
    """The prompt and the answer so far."""
    tokens: int
    """The length of the history. It is a field, since planning reads it many times for each row."""
    prompt: int
    max_tokens: int
    most: int
    """The most tokens that its cache may come to hold."""
    state: AwaitingRoom | Following | Computing = field(default_factory=AwaitingRoom)
    streamed: bool = False
    awaits_grammar: bool = False
    paused: bool = False
    """SizingActor has taken its seat. It keeps its cache for as long as nobody needs the room."""
    branches: int = 0
    """How many branches of a search it wants room for in the next step."""
    cached: int = 0
    cache_bytes: int = 0
    trims: bool = True
    last_report: Progress | None = None
    forks: set[int] = field(default_factory=set)
    """Where other prompts part from this one. A pass ends at each, since any kind of cache can be copied as it is."""
    images: ImageBytes = ImageBytes()  # noqa: RUF009
    images_end: int = 0
    """The place after its last tile."""

    @classmethod
    def of(cls, spec: SequenceSpec) -> Self:
        """A row under a grammar starts with room for one branch, to keep a checkpoint of its cache in."""
        prompt, guided = len(spec.prompt), isinstance(spec.guide, GrammarPending)
        sizes = prompt, prompt, spec.max_tokens, prompt + spec.reach
        row = cls(History.of(spec), *sizes, streamed=spec.streamed, awaits_grammar=guided, branches=int(guided))
        row.images, row.images_end = spec.image_bytes, spec.tiles[-1].end if spec.tiles else 0
        return row

    @property
    def image_bytes(self) -> int:
        """What its images take now. It has the tower's room until its cache is past them."""
        return self.images.held + self.images.work * (self.cached < self.images_end)

    @property
    def has_room(self) -> bool:
        return not isinstance(self.state, AwaitingRoom)

    @property
    def idle(self) -> bool:
        return self.paused or self.awaits_grammar

    @property
    def advances(self) -> bool:
        return isinstance(self.state, Computing) and not self.paused

    @property
    def has_answered(self) -> bool:
        return self.last_report is not None and self.last_report.completion_tokens > 0

    @property
    def computed(self) -> Computed:
        return Computed(self.history, self.cached, self.cache_bytes, self.trims)

    def samples_after(self, feed: Feed) -> bool:
        """Whether `feed` leaves it free to go on. It must stop at a fork, where another row will copy its cache."""
        return self.cached + feed.tokens == self.tokens and not (self.idle or self.forks)

    def advance(self, report: Progress) -> None:
        if report.taken_back:  # Kept prefixes share the old history, so the row takes a copy.
            self.history = self.history.first(self.tokens - report.taken_back)
            self.forks = {fork for fork in self.forks if fork <= len(self.history)}
        self.history.extend(report.tokens)
        self.tokens = len(self.history)
        self.cached, self.cache_bytes, self.trims = self.tokens - report.unfed, report.cache_bytes, report.trims
        self.branches, self.last_report = report.branches, report

    def lose_room(self) -> None:
        self.state, self.cached, self.cache_bytes, self.trims, self.forks = AwaitingRoom(), 0, 0, True, set()


Rows = Mapping[RequestId, BatchRow]
"""The rows of the batch, oldest first."""


class Demand(NamedTuple):
    """A row that can advance, and the tokens that it has to feed. With none, it holds logits to sample from."""

    row: RequestId
    tokens: int
    prompt: int = 0
    """The length of all that it must compute before it decodes, or 0 if it is decoding."""
    speculative: bool = False
    """Its grammar is not ready, and may never be."""
    watched: bool = False
    """It is decoding for a reader, who sees how long each step takes."""


def demands_of(rows: Rows) -> list[Demand]:
    """A leader that awaits its grammar is not speculative if a row that has one follows it."""
    ready = ((id_, row.state) for id_, row in rows.items() if not row.awaits_grammar)
    needed = {state.leader if isinstance(state, Following) else id_ for id_, state in ready}
    demands = []
    for id_, row in rows.items():
        if row.advances and (row.tokens > row.cached or not row.awaits_grammar):
            # A row that recomputes an evicted cache is not decoding, but a recurrent one that replays a draft is.
            decoding = row.has_answered and row.tokens - row.cached <= limits.DRAFT_TOKENS + 1
            wanted, prompt = min(row.forks, default=row.tokens) - row.cached, 0 if decoding else row.tokens
            demands.append(Demand(id_, wanted, prompt, id_ not in needed, row.streamed and decoding))
    return demands


def schedule(demands: Sequence[Demand], prefill_tokens: int) -> list[Feed]:
    """Shares one step between `demands`, which are oldest first. Every decoding row advances. Prompts share
    `prefill_tokens`: the oldest is sure of half, so it always advances, and the rest goes to the shortest first, so
    that a long prompt doesn't hold up a short one. Speculative rows get only the steps that nobody else wants."""
    demands = [demand for demand in demands if not demand.speculative] or demands
    readers = sum(demand.watched for demand in demands)
    prompts = [d for d in demands if not d.watched and d.tokens > (0 if readers and d.prompt else 1)]
    granted = {demand.row: demand.tokens for demand in demands}
    for demand in prompts:
        del granted[demand.row]
    left = prefill_tokens
    if prompts and readers:
        prompts, left = _gently(prompts, readers, prefill_tokens)
    if prompts:
        granted[prompts[0].row] = min(prompts[0].tokens, (left + 1) // 2)
        left -= granted[prompts[0].row]
    for demand in sorted(prompts, key=lambda demand: demand.tokens):
        if more := min(demand.tokens - granted.get(demand.row, 0), left):
            granted[demand.row] = granted.get(demand.row, 0) + more
            left -= more
    return [Feed(row, tokens) for row, tokens in granted.items()]


def only_decodes(feeds: Sequence[Feed], demands: Sequence[Demand], rows: Rows) -> bool:
    """Whether the next steps would feed the same rows a token each, so that the engine can take a run. A row's first
    token ends a run anyway, so a step that may bring one starts none."""
    all_are_fed = 0 < len(feeds) == sum(not demand.speculative for demand in demands)
    return all_are_fed and all(rows[feed.row].has_answered and rows[feed.row].samples_after(feed) for feed in feeds)


def longest_draft(demands: Sequence[Demand], prefill_tokens: int) -> int:
    """Drafts together make a step no wider than a chunk of prompt does."""
    return min(limits.DRAFT_TOKENS, prefill_tokens // max(sum(demand.tokens == 1 for demand in demands), 1))


def _gently(prompts: list[Demand], readers: int, prefill_tokens: int) -> tuple[list[Demand], int]:
    """Limits the prompts and tokens of a step that readers watch, so that newcomers barely lengthen it. More readers
    make a longer step, which can hide more tokens. A long prompt gets more too, or it would crawl."""
    portion = prefill_tokens * limits.WATCHED_PREFILL_SHARE
    longest = max(demand.prompt for demand in prompts)
    tokens = min(math.ceil(readers * portion + longest / limits.WATCHED_PREFILL_STEPS), (prefill_tokens + 1) // 2)
    rows = math.ceil(tokens / (2 * portion))  # A row costs as much as a few tokens, however few it has.
    return [prompts[0], *sorted(prompts[1:], key=lambda demand: demand.tokens)[: rows - 1]], tokens
