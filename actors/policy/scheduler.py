"""Who runs in the next step. A pure function."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from maskloop import limits
from maskloop.engine.protocol import Feed, RequestId


@dataclass(frozen=True)
class Demand:
    """A row that can advance, and the tokens that it has to feed. With none, it holds logits to sample from."""

    row: RequestId
    tokens: int
    prompt: int = 0
    """The length of all that it must compute before it decodes, or else 0."""
    speculative: bool = False
    """Its grammar is not ready, and may never be."""
    watched: bool = False
    """It is decoding for a reader, who sees how long each step takes."""


def schedule(demands: Sequence[Demand], prefill_tokens: int) -> list[Feed]:
    """`demands` are oldest first.

    Every decoding row advances. Prompts share `prefill_tokens`: the oldest is sure of half, so it always
    advances, and the rest goes to the shortest first, so that a long prompt doesn't hold up a short one.
    Speculative rows get only the steps that nobody else wants.
    """
    demands = [demand for demand in demands if not demand.speculative] or demands
    readers = sum(demand.watched for demand in demands)
    prompts = [d for d in demands if not d.watched and d.tokens > (0 if readers and d.prompt else 1)]
    granted = {demand.row: demand.tokens for demand in demands if demand not in prompts}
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


def longest_draft(demands: Sequence[Demand], prefill_tokens: int) -> int:
    """Drafts together make a step no wider than a chunk of prompt does."""
    return min(limits.DRAFT_TOKENS, prefill_tokens // max(sum(demand.tokens == 1 for demand in demands), 1))


def _gently(prompts: list[Demand], readers: int, prefill_tokens: int) -> tuple[list[Demand], int]:
    """The prompts and the tokens for a step that readers watch, so that newcomers barely lengthen it.

    More readers make a longer step, beside which more can hide. A long prompt gets more, or it would crawl.
    """
    portion = prefill_tokens * limits.WATCHED_PREFILL_SHARE
    longest = max(demand.prompt for demand in prompts)
    tokens = min(math.ceil(readers * portion + longest / limits.WATCHED_PREFILL_STEPS), (prefill_tokens + 1) // 2)
    rows = math.ceil(tokens / (2 * portion))  # A row costs as much as a few tokens, however few it has.
    return [prompts[0], *sorted(prompts[1:], key=lambda demand: demand.tokens)[: rows - 1]], tokens
