"""The decoder's blocks: who shares them, and when a sliding layer's are let go."""

import ctypes

from maskloop import limits
from maskloop.engine.backends.cpu.cache import BlockCache, Shape

WINDOW = 100
SLIDING = Shape(256, full_bytes=8, sliding_bytes=64, window=WINDOW)


def grown(cache, length, chunk=1):
    while count := min(chunk, length - cache.length):
        cache.make_room(count, 0)
        cache.length += count
    return cache


def addresses(cache, blocks):
    return list((ctypes.c_size_t * blocks).from_address(cache.make_room(1, 1).blocks[0]))


def test_a_clone_copies_only_the_block_that_it_writes_to_and_the_last_holder_none():
    first = grown(BlockCache(Shape(256, 64)), 600, 600)
    before, second = addresses(first, 3), first.clone()
    assert [ours == theirs for ours, theirs in zip(addresses(second, 3), before, strict=True)] == [True, True, False]
    assert addresses(first, 3) == before


def test_compacting_gives_back_the_blocks_that_a_rewind_cut_off():
    cache = grown(BlockCache(Shape(256, 64)), 600, 600)
    cache.rewind(256)
    cache.compact()
    assert (cache.length, cache.nbytes, cache.trims) == (256, 256 * 64, True)


def test_sliding_layers_stop_growing():
    cache = grown(BlockCache(SLIDING), 5000)
    assert cache.sliding.nbytes <= 64 * (WINDOW + limits.WINDOW_MARGIN + 2 * limits.KERNEL_CHUNK)
    assert (cache.full.nbytes, cache.trims, cache.cuts_anywhere) == (8 * 5120, False, False)


def test_a_rewind_is_exact_within_the_margin_or_the_last_pass_and_else_starts_again():
    def after(back, chunk):
        cache = grown(BlockCache(SLIDING), 1000, chunk)
        cache.rewind(1000 - back)
        return cache.length

    assert (after(limits.WINDOW_MARGIN, 1), after(500, 500), after(500, 1)) == (1000 - limits.WINDOW_MARGIN, 500, 0)


def test_a_lasting_checkpoint_keeps_its_window_for_a_fork_but_not_for_a_clone():
    cache = grown(BlockCache(SLIDING), 400)
    cache.checkpoint(lasting=True)
    grown(cache, 2000)
    fork, clone, held = grown(cache.fork(), 2001), grown(cache.clone(), 2001), cache.nbytes
    cache.drop_checkpoint()
    assert grown(cache, 2001).nbytes < held
    for each in (fork, clone, cache):
        each.rewind(1000)
    assert (fork.length, clone.length, cache.length) == (400, 0, 0)
