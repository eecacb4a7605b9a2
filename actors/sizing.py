"""SizingActor: admits requests, first come first served, while their tokens fit the budget."""

from collections.abc import Collection

from maskloop.actors.mailbox import Mailbox
from maskloop.actors.messages import Admit, Admitted, HasGrammar, Release, ToSizing
from maskloop.protocols import RequestId


class SizingActor:
    """A request reserves its prompt and its longest answer, so an admitted row never runs out of room."""

    def __init__(self, token_budget: int, max_rows: int) -> None:
        self.inbox = Mailbox[ToSizing]()
        self._token_budget = token_budget
        self._max_rows = max_rows
        self._waiting: dict[RequestId, Admit] = {}
        self._reserved: dict[RequestId, int] = {}
        self._awaiting_grammar: set[RequestId] = set()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    async def run(self) -> None:
        with self.inbox:
            while True:
                for message in [await self.inbox.receive(), *self.inbox.drain()]:
                    match message:
                        case Admit(request):
                            self._waiting[request] = message
                            if message.awaits_grammar:
                                self._awaiting_grammar.add(request)
                        case HasGrammar(request):
                            self._awaiting_grammar.discard(request)
                        case Release(request):
                            self._waiting.pop(request, None)
                            self._reserved.pop(request, None)
                            self._awaiting_grammar.discard(request)
                self._admit_in_order()

    def _admit_in_order(self) -> None:
        """Nobody passes a request that could run, or small ones could starve a large one.

        Those that await a grammar get half the room at most, so that a slow compile never fills the batch.
        """
        idle = [tokens for request, tokens in self._reserved.items() if request in self._awaiting_grammar]
        admitted = []
        for ask in self._waiting.values():
            if ask.request in self._awaiting_grammar:
                if not self._fits(ask, idle, share=0.5):
                    continue
                idle.append(ask.tokens)
            if not self._fits(ask, self._reserved.values(), share=1):
                break
            self._reserved[ask.request] = ask.tokens
            admitted.append(ask)
        for ask in admitted:
            del self._waiting[ask.request]
            ask.reply.send(Admitted())

    def _fits(self, ask: Admit, beside: Collection[int], share: float) -> bool:
        return len(beside) + 1 <= self._max_rows * share and sum(beside) + ask.tokens <= self._token_budget * share
