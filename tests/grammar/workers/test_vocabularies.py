"""One pool of workers, for models with different vocabularies."""

from contextlib import closing

from maskloop import Regex
from maskloop.grammar.protocol import Vocabulary, mask_allows
from maskloop.grammar.workers.pool import Pool, PoolView
from tests.support.workers import remote

TOKENS = [[b"a", b"b", b"c", b""], [b"", b"c", b"b", b"ab", b"a"]]


def test_one_pool_gives_each_vocabulary_its_own_masks_for_the_same_constraint(family):
    with closing(Pool()) as pool:
        pool.start(*(Vocabulary(tokens, frozenset({tokens.index(b"")})) for tokens in TOKENS))
        for number in (0, 1, 0, 1):
            with closing(remote(PoolView(pool, number), Regex("abc")).matcher()) as matcher:
                mask = matcher.mask()
            allowed = [token for index, token in enumerate(TOKENS[number]) if mask_allows(mask, index)]
            assert allowed == [token for token in TOKENS[number] if token and b"abc".startswith(token)]
        assert family.workers  # There is one supervisor, or `family` would raise.
