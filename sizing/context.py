"""How long one request may be, and how many tokens all of them may hold together."""

from maskloop import limits
from maskloop.errors import ContextError


def choose_context(window: int | None, asked: int | None) -> int:
    """What was asked for, within the model's window; else the window, capped."""
    if asked is None:
        return min(window or limits.DEFAULT_CONTEXT, limits.DEFAULT_CONTEXT)
    if window is not None and asked > window:
        raise ContextError(f"context is {asked:,}, but the model's window is {window:,} tokens; ask for less")
    return asked


def token_budget(context: int, memory_bytes: int, weight_bytes: int, cache_bytes_per_token: int) -> int:
    """Tokens whose cache fits beside the weights. Never under one context, so that any request can run alone."""
    spare = int(memory_bytes * limits.MEMORY_SHARE) - weight_bytes
    return max(spare // max(cache_bytes_per_token, 1), context)


def answer_room(context: int, prompt_tokens: int, max_tokens: int | None) -> int:
    """The most tokens that the answer may have. Raises `ContextError` if the prompt leaves none."""
    room = context - prompt_tokens
    if room < 1:
        raise ContextError(
            f"the prompt has {prompt_tokens:,} tokens, which leaves no room for an answer in the context of "
            f"{context:,}; shorten the prompt"
        )
    return room if max_tokens is None else min(max_tokens, room)
