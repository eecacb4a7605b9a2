"""Walks through a grammar's real masks."""

import numpy as np

from maskloop import AnswerError
from tests.support import tiny

_CLOSERS = [*b'"]}', tiny.EOS]


def open_tokens(matcher):
    return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.mask() or b"\xff" * 32, np.uint8), bitorder="little"))


def allows(grammar, text):
    """A byte at a time."""
    matcher = grammar.matcher()
    for token in [*text.encode(), tiny.EOS]:
        if not matcher.mask()[token // 8] >> token % 8 & 1:
            return False
        assert matcher.accept(token)
    return True


def passes(grammar, text):
    """Whether the check of a finished answer takes it."""
    try:
        grammar.check(text)
    except AnswerError:
        return False
    return True


def wander(grammar, rng, longest=400):
    """A random answer, or None if it gets too long. It fails if the masks ever lead to a dead end."""
    matcher, vocabulary = grammar.matcher(), grammar.vocabulary
    patience = rng.choice([0, 0.3, 0.7, 0.9])
    while len(matcher.tokens) < longest:
        tokens = open_tokens(matcher).tolist()
        assert tokens, f"nothing may follow {b''.join(vocabulary.tokens[t] for t in matcher.tokens)}"
        liked = _CLOSERS if rng.random() > patience else rng.choice([b'abc012,"-.tfn[{', range(33, 127), tokens])
        token = rng.choice([token for token in liked if token in tokens] or [t for t in tokens if t > 32] or tokens)
        if token in vocabulary.stop_ids:
            return b"".join(vocabulary.tokens[token] for token in matcher.tokens).decode()
        assert matcher.accept(token)
    return None
