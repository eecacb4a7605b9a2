"""Every limit, with its reason. docs/embedding.md lists the ones that callers can meet."""

import math

KIB = 1024
MIB = 1024 * KIB

CONSTRAINT_BYTES = 1 * MIB
"""Far past any schema written by hand, and small enough to read in a moment."""

CONSTRAINT_DEPTH = 128
"""The parsers behind a compile recurse once for each level."""

FLAG_COMBINATIONS = 4096
"""Of a `Flag` with gaps between its bits. Masks list them, and their number doubles with each member."""

SPELT_FLAGS = 4
"""Small models add badly, so the prompt lists each combination of a `Flag` with this few members: 16 at most."""

ALIAS_INDEX = 1000
"""In an `AliasPath`. The model must write each item before it, and the schema must list them."""

COMPILE_SECONDS = 10.0
"""An ordinary compile takes milliseconds. This and the deadlines of masks and checks count a worker's CPU time."""

COMPILE_TIERS = (0.05, 1.0)
COMPILE_SIZES = (4 * KIB, 64 * KIB)
"""A compile that has taken one of these times makes way for those that have taken less. Among those that have taken
the same, constraints under one of these lengths go first, since most of them are quick."""

COMPILE_WAIT_SECONDS = 0.1
"""A slower tier that has waited this long gets a moment of the slot, so that no stream of quick compiles stops it."""

DEADLINE_POLL_SECONDS = 0.02
CLOCK_FACTOR = 10
LEAST_CLOCK_SECONDS = 60.0
LONGEST_GAP_SECONDS = 1.0
"""How often a late worker's CPU time is read. On the clock it may take this many times its deadline, and this long at
least, of which a time when the program itself stood still counts for no more than the last."""

SLOW_COMPILE_SECONDS = 0.5
"""Past this, `check` warns."""

COMPILE_GRACE_SECONDS = 0.25
"""How long a compile that nobody waits for may go on. Most finish in that time, and serve a retry."""

COMPILE_QUEUE = 1024
"""Distinct constraints that wait for the slot. Well under REQUESTS, so that they can't shut out the rest."""

GRAMMAR_CACHE_BYTES = 128 * MIB
"""Thousands of ordinary grammars."""

REFUSAL_SECONDS = 600.0
"""How long a failure is remembered. Not for ever: near a limit, what a constraint costs varies from run to run."""

WORKER_BYTES = 1024 * MIB
WORKERS_BYTES = 2048 * MIB
"""What one worker, and all of them together, may add to the memory that they share."""

WORKER_STACK_BYTES = 16 * MIB
"""xgrammar recurses along chains of references, a kilobyte for each."""

WORKER_SOCKET_BYTES = 256 * KIB
"""Room for a draft's masks in one write. macOS gives a socket pair 8 KiB, less than one mask of most models."""

WORKER_START_SECONDS = 60
"""Loading xgrammar takes one second, but far longer from a cold network disk."""

WORKER_GRAMMARS = 16
IDLE_WORKERS = 8
IDLE_WORKERS_BYTES = 128 * MIB
IDLE_SECONDS = 2.0
"""Workers are kept, with the grammars that they served last, for the masks that those have filled. The latest
may pass that size for this long, since its compile is followed by masks, and those by a check."""

WORKER_NICENESS = 5
SLOW_WORKER_NICENESS = 10
WORKER_CPU_SHARE = 0.2
"""Workers yield to the model. One whose masks or checks take more than this share of a core yields more."""

SLOW_SECONDS = 0.25
SLOW_ROWS = 4
SLOW_TURN_SECONDS = 1.0
"""A row whose mask takes this long leaves its seat for one of these few, so that slow rows never fill the batch.
While others wait for them, its first turn there is this long."""

RUNAWAY_SECONDS = 0.25
"""How long abandoned work may go on in a worker that other rows share. They then move to workers of their own."""

QUICK_CHECK_SECONDS = 1.0
SLOW_CHECKS = 2
CHECK_SECONDS = 10.0
"""A final check mostly takes a millisecond, but references can make it exponential."""

SPELL_UNITS = 2000
REST_FACTOR = 4
"""Reading a large request takes turns with the model: a few milliseconds of work, then this many times the rest."""

INTAKE_SPELLS = (1, 8, math.inf)
"""The spells that each lane of intake gives a request before the next takes over, so that it waits behind its like."""

TOKEN_BYTES = 5
PROMPT_SLICE = 8192
PROMPT_CUT_TOKENS = 64
"""Prose has under this many bytes for each token. A text with more for each token of the context is counted in slices
of this many characters before it is tokenised whole, and a cut between two is taken to add this many tokens at most."""

WHITESPACE_RUN = 32
"""With flexible whitespace: room for deep indentation, but an end to a model that only wants spaces."""

DIGIT_RUN = 64
"""On each side of a number's point: room for any ordinary number, but an end to a model that only wants digits."""

AUTOMATON_STATES = 2000
AUTOMATON_WORK = 150_000
SCHEMA_STATES = 10_000
"""The states of one automaton, the steps to find them, and the states that lengths may add to a whole schema's.
Each new mask costs xgrammar time in proportion to the whole grammar."""

LARK_STATES = 100_000
LARK_TERMINAL_STATES = 10_000
"""The states that all of a Lark grammar's terminals may take, and that one may take beyond its own length."""

LARK_SHORT_TEXTS = 200
"""Strings of up to this many characters in all share an automaton with the ignored text before them."""

LARK_COUNT = 2000
"""A terminal with a larger count is not unrolled into states."""

LARK_CHOICES = 64
"""The texts that a lookbehind, or a group that is referred back to, may stand for. Each is written out."""

LARK_INDENTS = 6
"""Blocks within blocks, where indentation marks them. The grammar grows with the square of this."""

LARK_TEMPLATES = 10_000
"""Uses of templates with different arguments. One that calls itself with a longer argument would never end."""

SLOW_STATES = 100
SLOW_CASES = 200
"""`check` warns of more states than this that each try most of the vocabulary, and of more cases for one value."""

SCHEMA_CASES = 32
SCHEMA_WORK = 20_000
"""The cases that a schema's logic may make of one value, and how many may be examined in all. Masks follow every
case at once."""

COUNTER_STATES = 2000
"""The states that counting keys, or the items that "contains" asks for, may take."""

RULE_CACHE_BYTES = 32 * MIB
"""Masks of the rules that grammars have in common, such as strings and numbers, in each worker."""

PATTERN_SECONDS = 2.0
"""For one match of a pattern that no automaton can decide, since it can backtrack for ever."""

MASK_LEAD_SECONDS = 0.001
"""How long a pass waits for each of its masks first, but no longer in all than for drafts. One that is in time can
narrow the output head, or show an answer to be over."""

MASK_GRACE_SECONDS = 0.005
"""How long a step waits for a late mask before its row sits out."""

MASK_SECONDS = 30.0
"""When a late mask fails its row. The first mask of a very large enum takes seconds."""

REQUESTS = 4096
"""Requests in one runtime, waiting or running. Inboxes are unbounded, so this is what bounds them."""

ROWS = 16
"""Requests in the batch. Attention runs row by row, so a wider batch gains little."""

UNREAD_CHUNKS = 64
"""A stream's row pauses when its reader is this far behind, and resumes when half have been read."""

READ_AHEAD = 2 * ROWS
"""Prompts that `generate_many` holds: a full batch, and the next one ready."""

BATCH_LINE_BYTES = 16 * MIB
"""One line of a batch: room for a million-token prompt and the largest constraint. READ_AHEAD of them are held."""

FINGERPRINT_WHOLE_BYTES = 64 * MIB
FINGERPRINT_STRIDE_BYTES = MIB
FINGERPRINT_SAMPLE_BYTES = 4096
"""A batch knows its model by a hash of its files. Of a larger file it reads one sample in each stride, which meets
every large matrix and takes a small part of the time of loading. Records store the hash, so these must never change."""

BATCH_REMARKS = 100
BATCH_REPORT_SECONDS = 30.0
"""The failed lines, and the ignored keys, that a batch names on standard error; and how often it reports its
progress to a log. A night's run leaves one that can still be read."""

PREFILL_TOKENS_CPU = 128
PREFILL_TOKENS_GPU = 1024
"""Prompt tokens in one step. Running streams and cancellations wait for at most this much work."""

WATCHED_PREFILL_SHARE = 1 / 32
WATCHED_PREFILL_STEPS = 16
"""A stream's reader sees every gap. So while streams decode, a step takes only this share of those tokens for
each stream, plus enough to finish the longest prompt in this many steps, and half of them at most."""

SAMPLED_POSITIONS_CPU = 4
"""A CPU samples this many positions at a time, so that their logits stay in its cache."""

DRAFT_TOKENS = 24
"""The longest draft: a long key and its value. Few guesses hold for longer."""

DRAFT_SOURCE_BYTES = 256 * KIB
"""Guesses are looked up in this much of the latest text, so that a lookup's time has a bound."""

DRAFT_SECONDS = 0.02
DRAFT_DEADLINE_SECONDS = 1.0
"""A draft stops growing once its masks have taken this long, since any of them may go unused. One that passes the
deadline is given up, and its grammar has none for REFUSAL_SECONDS."""

DRAFT_LEAD_SHARE = 0.5
"""The part of its own time that a pass waits for drafts. A row whose last was later isn't waited for."""

REPAIRS = 100
REPAIR_TOKENS = 2048
"""The times that one answer may be sent back, and the tokens that it may lose by that, before it is made to fail."""

BRANCHES = 6
BRANCH_TOKENS = 8
"""The prefixes that a search expands in one pass, and the tokens that each may bring. A CPU runs this many rows in
little more than the time of one."""

SEARCH_ROUNDS = 24
LISTED_ROUNDS = 96
SEARCH_FANOUT = 24
LISTED_FANOUT = 256
"""The passes that the search for one value may take, and the likeliest tokens that it keeps at each position: for a
date or the like, and for a member of a list. A `Choice` is searched to its end."""

BANNING_BIAS = -100
"""OpenAI's clients ban a token with this. No respelling uses one that has it."""

ENDING_MASKS = 48
"""The masks that are tried for the least ending of a value that the model would have ended sooner."""

SEARCHED_OPTIONS = 4096
"""A `Choice` with more is searched as an enum is, since spelling each option would take longer than the answer."""

KEPT_CHOICES = ROWS
"""The latest choices whose scores are kept, for the samples of a prompt that are still waiting for a seat."""

SHARED_ROUNDS = 4
"""The rounds of a search that one step takes from what other samples have computed. Each is about a millisecond."""

VALUE_TOKENS = 32
"""A longer value is searched and held back in pieces of this length, unless it is a member of a list."""

OWN_VALUE_TOKENS = 16
"""How much of a value is read in the model's own form, before the search for an allowed one."""

WANTED_TOKENS = 48
"""How much of what the model wanted is read, for each value that was overruled."""

LAST_REPAIRS = 0.25
"""With no more than this share of either left, an array that repeats an item is ended if it may be."""

NEAR_MULTIPLES = 16
"""Those on each side of a number that are tried in its place."""

CLOSING_BYTES = 32 * KIB
"""A longer ending is taken to need a token for each byte, since counting its tokens takes a state for each."""

CLOSING_BEAM = 4
CLOSING_WALKS = 256
CLOSING_STATES = 20_000
"""The search for an answer with fewer tokens than the shortest in bytes: its width, and its work, a second or two."""

WITNESS_BYTES = 40
WITNESS_WORK = 20_000
"""The search for an ending that passes the rules that are checked after: the bytes that it tries at one place, and
in all."""

AMPLE_ROOM = 16
"""With this many tokens for each byte of the shortest ending, a stream doesn't wait for that search."""

PREFIXES = 32
PREFIX_SHARE = 1 / 4
"""The caches that are kept after their requests, and their part of the budget: few programs want all their memory
spent on guesses. The most useful one may be larger, as a long conversation's is."""

LEAST_PREFIX = 16
"""Fewer tokens are computed sooner than a cache is copied. Half of a shorter prompt is enough."""

DEFAULT_CONTEXT = 32_768
"""The cap on a model's window when what fits is unknown."""

CONTEXT_FLOOR = 4096
CONTEXT_STEP = 1024
"""An automatic context is long enough to be of use, and doesn't move with each small change in memory."""

OUTPUT_MARGIN = 256
OUTPUT_FLOOR = 512
"""Another server's template adds tokens that we can't count, and an answer needs some room however long the prompt."""

MEMORY_SHARE = 0.85
FREE_SHARE = 0.9
"""The part of the device's memory, and at most of what is free, that weights, caches and passes may fill."""

RESERVE_SHARE = 1 / 32
RESERVE_BYTES = 256 * MIB
MEMORY_POLL_SECONDS = 0.25
"""When other programs take memory, the budget shrinks to leave this part of the device's free, and this much at most.
A look at what is free takes under a millisecond."""

DRIFT_SHARE = 1 / 8
MOST_LOSS = 2
"""Where memory was short from the start: the part of what was free that may go before the budget shrinks, as
Python's own objects take some, and the most bytes that it then loses for each."""

ESTIMATE_TRUST = 0.8
"""A model is refused before its download only if even this part of its estimated weights can't fit."""

CACHE_BLOCK = 256
"""Caches grow by this many tokens, as mlx-lm's own do. Each growth is a copy."""

DECODING_TOKENS = 32
"""A row that brings no more to a pass can share an attention call: a token and the longest draft. Metal has one fused
kernel for up to 8 queries, and another for more."""

WINDOW_MARGIN = 2 * DECODING_TOKENS
"""What a slot keeps beyond a sliding window, so that a row can go back over a draft or a value without a copy."""

GROUP_SPREAD = 4
SHORT_ROW_TOKENS = 2048
"""Rows share an attention call if the longest is at most this many times the shortest, or has at most this many tokens:
reading that much padding costs less than a second call. A group may also have this many slots for each of its rows."""

LEAST_SEEN_TOKENS = 64
"""A group attends over at least this many tokens, so that a short answer doesn't meet a new shape every few steps."""

IDLE_SLOT_PASSES = 16
"""A row keeps its slot while it sits out this many passes, as for a late mask. After that it is copied out."""

PADDING_SHARE = 1 / 5
NEW_PADDING_SHARE = 3 / 4
"""The part of the unused budget that a batch's padding may take. It is under 1 - LOGPROBS_SHARE, so that rows always
have room. A new group takes only a part of that, or the next chunk of a prompt would break it up again."""

LEAST_SEATS = 16
CPU_SEATS = 32
GPU_SEATS = 64
SEAT_TOKENS = 256
"""The requests in a batch. A CPU has two for each core, within the first two limits: each row costs it real work. A GPU
that batches attention has as many as its budget holds at this length, within the first limit and the third."""

GROWTH_AHEAD = 128
"""A row starts only if there is room for this much of its answer, so that most are never evicted."""

GROWTH_REPORT = 32
"""The tokens that a row gains before admission hears of them."""

LEAST_CHUNK = 32
"""Admission leaves room for a pass over this many tokens of a prompt. Smaller chunks are far slower."""

SLACK_SHARE = 1 / 20
SLACK_BYTES = 512 * MIB
"""The part of the budget, and the most, that no row is given. Freed buffers may hold half of it, for reuse, and the
rest is for the requests' own objects and threads."""

CORRECTION_MARGIN = 1.1
MOST_CORRECTION = 8
"""An estimate that a measurement passes is raised beyond it, since the next may be a little higher. But not without
end: a measurement also counts whatever else the program does with MLX at that time."""

CONFIG_BYTES = 32 * MIB
MODEL_LAYERS = 10_000
MODEL_LOOPS = 16
"""Far past any model's config, table of tensors, or description from Ollama."""

HUB_SECONDS = 10.0
"""For the Hub's first answer about a model that isn't cached. Its own client waits this long for each file's."""

REASON_CHARACTERS = 600
"""Of a library's reason why a model can't be loaded. Some list every tensor."""

PROBE_SECONDS = 10.0
"""For an answer from Ollama, or from the GPU's driver."""

STOP_STRINGS = 64
STOP_STRING_BYTES = 1 * KIB
"""Each stop string is searched for after each token, on the model's thread."""

TOOLS = 512
TOOL_CALLS = 32
"""The tools of one request, and the calls in one reply: an end to a model that only wants to call."""

THINKING_TOKENS = {"low": 512, "medium": 2048, "high": None}
"""What a level means to a model whose template has no levels of its own."""

TOP_LOGPROBS = 100
"""Alternatives kept for each token of an answer."""

LOGPROB_BYTES = 1024
ALTERNATIVE_BYTES = 16
"""What one token's logprob takes, with the chunk that it came in, and what each alternative adds."""

CALL_LOGPROBS_SHARE = 1 / 4
LOGPROBS_SHARE = 3 / 4
"""The part of the budget that the logprobs of one call may come to fill, and those of all calls. They can't be evicted,
so the rest is always there for caches."""

FEW_LOGPROBS_SHARE = 1 / 32
"""A caller that has been promised half of the room for logprobs may still have this part of what is left."""

KERNEL_THREADS = 16
"""The CPU kernel is bound by memory bandwidth well before this."""

KERNEL_BITS = (4, 8)
KERNEL_GROUPS = (32, 64, 128)
"""The affine quantisations that the kernel runs as they are: no weight straddles a word. It widens the others."""

KERNEL_SLAB_BYTES = 256 * MIB
"""Address space that packed matrices share. Only what they fill takes memory, to the next huge page."""

BODY_BYTES = 4 * MIB
BODY_VALUES = 250_000
MESSAGES = 10_000
BIASES = 10_000
"""About a million tokens of text. A body is parsed on the event loop, where each value takes time and memory."""

REPLY_PIECE_BYTES = 128 * KIB
WRITTEN_TOKENS = 16_384
"""A longer reply is written in pieces of this size, each about a millisecond's work. The JSON of this many tokens is
kept, since the same few thousand are the alternatives of most logprobs."""

OPEN_REQUESTS = 1024
CHOICES = 128
"""Answers in progress over HTTP, and those that one request may ask for, as OpenAI has it."""

BACKLOG = 2048
OPEN_FILES = 10_240
"""Room for a burst of more clients than that, so that each is told to retry. macOS allows no more files."""

RETRY_SECONDS = 1
"""A full batch ends a request about this often."""

BODY_SECONDS = 60.0
"""How long a client that has stopped sending may hold its place."""

IDLE_CONNECTION_SECONDS = 120
"""Longer than routers and clients keep one, or they would send on a connection that is closing. A client
that reads nothing for this long is dropped too."""

GRACE_SECONDS = 30.0
FAREWELL_SECONDS = 2.0
"""After SIGTERM: for open requests to finish, and then for the errors of the rest to be sent."""
