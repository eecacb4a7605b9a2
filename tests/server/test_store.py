"""The store of responses. The oracle is a plain dict of whole conversations."""

import random

import pytest

from maskloop import limits
from maskloop.server.guard import Caller
from maskloop.server.store import ResponseStore

MIB = 1 << 20


def caller(key="", origin="", address="127.0.0.1", *, verified=False):
    return Caller(key, origin, address, verified)


ANN, BOB = caller("ann", verified=True), caller("bob", verified=True)


def test_a_response_that_is_found_has_its_whole_conversation_whatever_was_dropped():
    rng, now, most = random.Random(0), [0.0], 300_000
    store, oracle, lost = ResponseStore(most, lambda: now[0]), {}, 0
    for step in range(3000):
        who, id_ = rng.choice([ANN, BOB]), str(rng.randint(max(step - 40, 0), step))
        found, now[0] = store.get(who, id_), now[0] + rng.choice([1] * 200 + [limits.STORE_SECONDS / 2])
        lost += found is None and (who, id_) in oracle
        assert found is None or found.conversation() == oracle[who, id_]
        assert store.item(who, f"item {id_}") == (found and oracle[who, id_][-1])
        if rng.random() < 0.1:
            assert (store.delete(who, id_), store.get(who, id_)) == (found is not None, None)
        inputs = [*(found.conversation() if found else []), rng.choice([b"a", b"b" * 3000])]
        if store.put(who, str(step), b"{}", inputs, {f"item {step}": (output := rng.choice([b"x", b"y"]))}):
            oracle[who, str(step)] = [*inputs, output]
        assert store.nbytes <= most
    now[0] += limits.STORE_SECONDS
    assert (store.get(ANN, "0"), store.nbytes, lost > 10) == (None, 0, True)


def test_a_conversation_that_is_sent_whole_each_turn_takes_room_only_for_its_new_items():
    store, items, sizes = ResponseStore(), [], []
    for turn in range(100):
        items.append(b"%04d" % turn * 1000)
        store.put(ANN, str(turn), b"{}", [bytes(bytearray(item)) for item in items], {f"m{turn}": b"answer"})
        items.append(b"answer")
        sizes.append(store.nbytes)
    assert sizes[99] - sizes[98] == sizes[1] - sizes[0] < 8000


@pytest.mark.parametrize(
    ("quiet", "greedy"),
    [
        (ANN, lambda _: BOB),
        (caller("ann"), lambda _: caller("bob")),
        (caller(address="192.0.2.1"), lambda number: caller(f"key {number:04}")),
        (ANN, lambda number: caller("bob", f"http://localhost:{number + 1000}", verified=True)),
    ],
    ids=["keys", "unchecked keys", "a new key each time", "a new origin each time"],
)
def test_a_caller_who_fills_the_store_loses_only_its_own_responses(quiet, greedy):
    store = ResponseStore(MIB)
    store.put(quiet, "mine", b"{}", [b"x" * 200_000], {})
    assert all(store.put(greedy(number), str(number), b"{}", [b"%04d" % number * 9000], {}) for number in range(200))
    assert not store.put(greedy(0), "too large", b"{}", [b"x" * MIB], {})
    assert store.get(quiet, "mine")
    assert (store.get(greedy(0), "0"), store.get(greedy(199), "199").id) == (None, "199")


def test_a_response_expires_a_while_after_its_last_use():
    now = [0.0]
    store = ResponseStore(clock=lambda: now[0])
    for id_ in ("used", "idle"):
        store.put(ANN, id_, b"{}", [b"question"], {f"{id_} item": b"answer"})
    for _ in range(3):
        now[0] += limits.STORE_SECONDS - 1
        assert store.item(ANN, "used item") == b"answer"
    assert (store.get(ANN, "used").id, store.get(ANN, "idle"), store.item(ANN, "idle item")) == ("used", None, None)


def test_only_a_checked_key_follows_its_caller_to_another_address():
    store = ResponseStore()
    for who in (ANN, caller("ann")):
        store.put(who, "id", b"{}", [], {})
    assert store.get(caller("ann", address="192.0.2.1", verified=True), "id")
    assert not store.get(caller("ann", address="192.0.2.1"), "id")
    assert not store.delete(BOB, "id")
