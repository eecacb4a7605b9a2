"""The responses that a later request may refer to, in memory.

A conversation is a path in a tree of items, and responses whose conversations start alike share that start. So each
turn costs only its new items, whether its client names the last response or sends everything again. An item stays for
as long as any response is after it, so a response that can be found has its whole conversation.
"""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from maskloop import limits
from maskloop.server.guard import Caller


@dataclass(eq=False, slots=True)
class _Item:
    before: "_Item | None"
    data: bytes
    uses: int = 0
    """How many items and responses come straight after it."""


@dataclass(eq=False, slots=True)
class StoredResponse:
    id: str
    body: bytes
    outputs: Mapping[str, bytes]
    """The items that it added to the conversation, by their ids."""
    last: _Item | None

    def conversation(self) -> list[bytes]:
        """Its input, with that of the responses before it, and then its output."""
        items, item = [], self.last
        while item:
            items.append(item.data)
            item = item.before
        return items[::-1]


class _Owner(NamedTuple):
    """Callers are told apart as they are for cached prompts. Those that share an account share its part of the room."""

    account: str
    salt: str


@dataclass(eq=False)
class _Holdings:
    """All that one caller has stored."""

    owner: _Owner
    responses: OrderedDict[str, StoredResponse] = field(default_factory=OrderedDict)
    """By id, with the least recently used first."""
    by_output: dict[str, StoredResponse] = field(default_factory=dict)
    items: dict[tuple[_Item | None, bytes], _Item] = field(default_factory=dict)
    nbytes: int = 0


class ResponseStore:
    """One daemon has one, for all of its models. Only the event loop may use it."""

    def __init__(self, most_bytes: int = limits.STORE_BYTES, clock: Callable[[], float] = time.monotonic) -> None:
        self._most_bytes, self._clock = most_bytes, clock
        self._holdings: dict[_Owner, _Holdings] = {}
        self._accounts = Counter[str]()
        self._last_used = OrderedDict[tuple[_Holdings, str], float]()
        self.nbytes = 0

    def put(self, caller: Caller, id_: str, body: bytes, inputs: Sequence[bytes], outputs: Mapping[str, bytes]) -> bool:
        """Stores a response, whose `inputs` are its whole conversation. Returns whether there was room to keep it."""
        self._expire()
        owner, conversation = _owner(caller), [*inputs, *outputs.values()]
        if _overhead(owner) + _size(body, *outputs.values(), *conversation) > self._most_bytes:
            return False
        if owner not in self._holdings:
            self._holdings[owner] = _Holdings(owner)
            self._charge(self._holdings[owner], _overhead(owner))
        holdings = self._holdings[owner]
        holdings.responses[id_] = response = StoredResponse(id_, body, outputs, self._add_items(holdings, conversation))
        holdings.by_output |= dict.fromkeys(outputs, response)
        self._charge(holdings, _size(body, *outputs.values()))
        self._last_used[holdings, id_] = self._clock()
        while self.nbytes > self._most_bytes:
            self._evict()
        return id_ in holdings.responses

    def get(self, caller: Caller, id_: str) -> StoredResponse | None:
        """The caller's response with this id, whose time starts again."""
        self._expire()
        if not (holdings := self._holdings.get(_owner(caller))) or id_ not in holdings.responses:
            return None
        self._last_used[holdings, id_] = self._clock()
        self._last_used.move_to_end((holdings, id_))
        holdings.responses.move_to_end(id_)
        return holdings.responses[id_]

    def item(self, caller: Caller, id_: str) -> bytes | None:
        """An output item of one of the caller's responses. This counts as a use of that response."""
        holdings = self._holdings.get(_owner(caller))
        holder = holdings.by_output.get(id_) if holdings else None
        return holder.outputs[id_] if holder and self.get(caller, holder.id) else None

    def delete(self, caller: Caller, id_: str) -> bool:
        """Returns whether the caller had that response. Its items stay in the conversations of later ones."""
        if found := self.get(caller, id_) is not None:
            self._remove(self._holdings[_owner(caller)], id_)
        return found

    def _add_items(self, holdings: _Holdings, conversation: Sequence[bytes]) -> _Item | None:
        """Returns the conversation's last item, which has gained a use."""
        items, last = holdings.items, None
        for data in conversation:
            if (last, data) not in items:
                items[last, data] = _Item(last, data)
                self._charge(holdings, _size(data))
                if last:
                    last.uses += 1
            last = items[last, data]
        if last:
            last.uses += 1
        return last

    def _remove(self, holdings: _Holdings, id_: str) -> None:
        response = holdings.responses.pop(id_)
        del self._last_used[holdings, id_]
        for output in response.outputs:
            del holdings.by_output[output]
        self._charge(holdings, -_size(response.body, *response.outputs.values()))
        item = response.last
        while item and item.uses == 1:
            del holdings.items[item.before, item.data]
            self._charge(holdings, -_size(item.data))
            item = item.before
        if item:
            item.uses -= 1
        if not holdings.responses:
            self._charge(holdings, -_overhead(holdings.owner))
            del self._holdings[holdings.owner]

    def _expire(self) -> None:
        oldest = self._clock() - limits.STORE_SECONDS
        while self._last_used and next(iter(self._last_used.values())) <= oldest:
            self._remove(*next(iter(self._last_used)))

    def _evict(self) -> None:
        """The caller that holds the most loses a response, so nobody can push out one that holds less."""
        largest = max(self._holdings.values(), key=lambda each: (self._accounts[each.owner.account], each.nbytes))
        self._remove(largest, next(iter(largest.responses)))

    def _charge(self, holdings: _Holdings, nbytes: int) -> None:
        self.nbytes += nbytes
        holdings.nbytes += nbytes
        self._accounts[account := holdings.owner.account] += nbytes
        if not self._accounts[account]:
            del self._accounts[account]


def _owner(caller: Caller) -> _Owner:
    return _Owner(caller.account, caller.salt(None))


def _overhead(owner: _Owner) -> int:
    return limits.STORED_CALLER_BYTES + len(owner.salt)


def _size(*texts: bytes) -> int:
    return sum(map(len, texts)) + len(texts) * limits.STORED_OBJECT_BYTES
