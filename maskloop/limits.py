"""Every limit, with its reason. docs/embedding.md lists the ones that callers can meet."""

KIB = 1024
MIB = 1024 * KIB

CONSTRAINT_BYTES = 1 * MIB
"""Far past any schema written by hand, and small enough to read in a moment."""

CONSTRAINT_DEPTH = 128
"""The parsers behind a compile recurse once for each level."""

COMPILE_STACK_BYTES = 512 * MIB
"""xgrammar recurses along chains of references. Only the pages that it touches cost memory."""

GRAMMAR_CACHE_BYTES = 128 * MIB
"""Thousands of ordinary grammars."""

WHITESPACE_RUN = 32
"""With flexible whitespace: room for deep indentation, but an end to a model that only wants spaces."""

PATTERN_SECONDS = 2.0
"""For all the pattern matches of one final check, since a pattern can backtrack for ever."""

MASK_GRACE_SECONDS = 0.005
"""How long a step waits for a late mask before its row sits out."""

MASK_SECONDS = 30.0
"""When a late mask fails its row. The first mask of a very large enum takes seconds."""

REQUESTS = 4096
"""Requests in one runtime, waiting or running. Inboxes are unbounded, so this is what bounds them."""

ROWS = 16
"""Requests in the batch. Attention runs row by row, so a wider batch gains little."""

READ_AHEAD = 2 * ROWS
"""Prompts that `generate_many` holds: a full batch, and the next one ready."""

PREFILL_TOKENS_CPU = 128
PREFILL_TOKENS_GPU = 1024
"""Prompt tokens in one step. Running streams and cancellations wait for at most this much work."""

DEFAULT_CONTEXT = 32_768
"""The cap on a model's window when no context is given."""

MEMORY_SHARE = 0.85
"""The part of the device's memory that weights and caches may fill."""

STOP_STRINGS = 64
STOP_STRING_BYTES = 1 * KIB
"""Each stop string is searched for after each token, on the model's thread."""

TOP_LOGPROBS = 100
"""Alternatives kept for each token of an answer."""

KERNEL_THREADS = 16
"""The CPU kernel is bound by memory bandwidth well before this."""
