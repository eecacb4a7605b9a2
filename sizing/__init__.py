"""How much context fits in memory, and how long an answer may be. The public names are pure arithmetic."""

from maskloop.sizing.context import choose_context, converge, memory_budget, output_budget
from maskloop.sizing.model.cache import cache_for

__all__ = ["cache_for", "choose_context", "converge", "memory_budget", "output_budget"]
