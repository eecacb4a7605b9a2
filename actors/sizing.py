"""SizingActor: admits requests, first come first served, while their tokens fit the budget."""

from maskloop.actors.mailbox import Mailbox
from maskloop.actors.messages import Admit, Admitted, Release, ToSizing
from maskloop.protocols import RequestId


class SizingActor:
    """A request reserves its prompt and its longest answer, so an admitted row never runs out of room."""

    def __init__(self, token_budget: int, max_rows: int) -> None:
        self.inbox = Mailbox[ToSizing]()
        self._token_budget = token_budget
        self._max_rows = max_rows
        self._waiting: dict[RequestId, Admit] = {}
        self._reserved: dict[RequestId, int] = {}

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
                        case Release(request):
                            self._waiting.pop(request, None)
                            self._reserved.pop(request, None)
                self._admit_in_order()

    def _admit_in_order(self) -> None:
        """Nobody passes the head of the queue, or small requests could starve a large one."""
        while self._waiting and len(self._reserved) < self._max_rows:
            first = next(iter(self._waiting.values()))
            if sum(self._reserved.values()) + first.tokens > self._token_budget:
                return
            del self._waiting[first.request]
            self._reserved[first.request] = first.tokens
            first.reply.send(Admitted())
