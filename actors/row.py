"""What scheduling needs to know of a row. The engine holds the rest."""

from dataclasses import dataclass, field

from maskloop import limits
from maskloop.actors.mailbox import Mailbox
from maskloop.actors.messages import Join, ToRequest
from maskloop.actors.policy.memory import Tenant
from maskloop.actors.policy.prefixes import Computed, History
from maskloop.engine.protocol import Progress, RequestId
from maskloop.grammar.protocol import GrammarPending
from maskloop.sizing.cost import Cost


@dataclass
class Row:
    history: History
    """Its prompt and its answer so far."""
    most: int
    reply: Mailbox[ToRequest]
    streamed: bool
    awaits_grammar: bool
    guided: bool
    cached: int = 0
    cache_bytes: int = 0
    trims: bool = True
    answered: int = 0
    paused: bool = False
    resident: bool = False
    """It has room in memory. Only then may it run."""
    last_report: Progress | None = None
    leader: tuple[RequestId, int] | None = None
    """Another row, and a number of tokens that the two share. This one waits to copy them."""
    forks: set[int] = field(default_factory=set)
    """Where other prompts part from this one. A pass ends at each, since any kind of cache can be copied as it is."""

    @classmethod
    def of(cls, join: Join) -> "Row":
        spec = join.spec
        pending = isinstance(spec.guide, GrammarPending)
        return cls(
            History(spec.prompt, spec.scope),
            len(spec.prompt) + spec.reach,
            join.reply,
            spec.streamed,
            pending,
            pending,
        )

    @property
    def tokens(self) -> int:
        return len(self.history)

    @property
    def unfed(self) -> int:
        return self.tokens - self.cached

    @property
    def wanted(self) -> int:
        """The tokens that its next pass may take."""
        return min(self.forks, default=self.tokens) - self.cached

    @property
    def decoding(self) -> bool:
        """Not while it recomputes a cache that was evicted; but a recurrent row may replay a draft's worth."""
        return self.answered > 0 and self.unfed <= limits.DRAFT_TOKENS + 1

    @property
    def leads(self) -> bool:
        return self.leader is None and self.resident and not self.paused

    @property
    def computed(self) -> Computed:
        return Computed(self.history, self.cached, self.cache_bytes, self.trims)

    def tenant(self, cost: Cost) -> Tenant:
        excess, idle = max(self.cache_bytes - cost.held(self.cached), 0), self.paused or self.awaits_grammar
        branches = self.last_report.branches if self.last_report else int(self.guided)  # For a checkpoint.
        return Tenant(self.tokens, self.most, self.cached, excess, self.resident, idle, bool(self.forks), branches)

    def advance(self, report: Progress) -> None:
        if report.taken_back:  # A copy, since kept prefixes share the old one.
            self.history = self.history.first(self.tokens - report.taken_back)
            self.forks = {fork for fork in self.forks if fork <= self.tokens}
        self.history.extend(report.tokens)
        self.cached, self.cache_bytes, self.trims = self.tokens - report.unfed, report.cache_bytes, report.trims
        self.answered, self.last_report = report.completion_tokens, report

    def lose_cache(self) -> None:
        self.cached, self.cache_bytes, self.trims, self.leader, self.forks = 0, 0, True, None, set()
