"""Every limit, with its reason. docs/embedding.md lists the ones that callers can meet."""

import math

KIB = 1024
MIB = 1024 * KIB

CONSTRAINT_BYTES = 1 * MIB
"""Far past any schema written by hand, and small enough to read in a moment."""

CONSTRAINT_DEPTH = 128
"""The parsers behind a compile recurse once for each level."""

FLAG_COMBINATIONS = 4096
"""The most values that masks list for a `Flag` with gaps between its bits. Each member doubles their number."""

SPELT_FLAGS = 4
"""Small models add badly, so the prompt lists each combination of a `Flag` with this few members: 16 at most."""

ALIAS_INDEX = 1000
"""The largest index in an `AliasPath`. The model must write each item before it, and the schema must list them."""

COMPILE_SECONDS = 10.0
"""An ordinary compile takes milliseconds. This and the deadlines of masks and checks count a worker's CPU time."""

COMPILE_TIERS = (0.05, 1.0)
COMPILE_SIZES = (4 * KIB, 64 * KIB)
"""A compile that has taken one of these times makes way for those that have taken less. Among those that have taken
the same, constraints under one of these lengths go first, since most of them are quick."""

COMPILE_WAIT_SECONDS = 0.1
"""A slower tier of compiles that has waited this long gets a moment of the slot, so quick ones never starve it."""

DEADLINE_POLL_SECONDS = 0.02
CLOCK_FACTOR = 10
LEAST_CLOCK_SECONDS = 60.0
LONGEST_GAP_SECONDS = 1.0
"""A late worker's CPU time is read every DEADLINE_POLL_SECONDS. One that gets no CPU is given up after CLOCK_FACTOR
times its deadline on the clock, and LEAST_CLOCK_SECONDS at least. A time when the program itself stood still counts
for no more than LONGEST_GAP_SECONDS."""

SLOW_COMPILE_SECONDS = 0.5
"""Past this, `check` warns."""

COMPILE_GRACE_SECONDS = 0.25
"""How long a compile that nobody waits for may go on. Most finish in that time, and serve a retry."""

COMPILE_QUEUE = 1024
"""This many distinct constraints may wait to compile. It is well under REQUESTS, so they can't shut out the rest."""

GRAMMAR_CACHE_BYTES = 128 * MIB
"""The cache of compiled grammars holds thousands of ordinary ones."""

REFUSAL_BYTES = KIB
"""A cached refusal is counted as its texts and this much more, for the objects around them."""

REFUSAL_SECONDS = 600.0
"""A refused constraint is tried again after this long, since near a limit its cost varies from run to run."""

WORKER_BYTES = 1024 * MIB
WORKERS_BYTES = 2048 * MIB
"""What one worker, and all of them together, may add to the memory that they share."""

WORKER_STACK_BYTES = 16 * MIB
"""xgrammar recurses along chains of references, a kilobyte for each."""

WORKER_SOCKET_BYTES = 256 * KIB
"""Room for a batch's requests, or a call's masks, in one write. macOS gives a socket pair only 8 KiB."""

SHARED_REPLY_BYTES = 16 * MIB
"""The memory in which a worker leaves a batch's replies: some 800 masks of a 150,000-token vocabulary. Only the part
that is used takes memory, and what doesn't fit goes through the socket."""

WATCHDOG_SECONDS = 0.002
"""A worker checks this often on a batch that it hasn't finished. If two checks find it at the same request, another
thread takes over the rest. Twice this is under MASK_GRACE_SECONDS, so that the other rows needn't sit out."""

WORKER_SWITCH_SECONDS = 0.0005
"""A slow request may hold a worker's GIL this long at a time. With Python's 5 ms, the others would all be late."""

WORKER_START_SECONDS = 60
"""Loading xgrammar takes one second, but far longer from a cold network disk."""

TOKENIZER_SECONDS = 60
"""A child reads the tokenizer in a second or two. If it is still at it so long after the weights have loaded, it is
taken to be stuck, and the program reads the tokenizer itself."""

WORKER_GRAMMARS = 16
IDLE_WORKERS = 8
IDLE_WORKERS_BYTES = 128 * MIB
IDLE_SECONDS = 2.0
"""So many idle workers are kept, each with its latest grammars, for the masks that those have filled. The worker that
was used last may pass their size for IDLE_SECONDS, since a compile is followed by masks, and those by a check."""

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

QUICK_CHECKS = 16
QUICK_CHECK_SECONDS = 1.0
SLOW_CHECKS = 2
CHECK_SECONDS = 10.0
"""A final check mostly takes a millisecond, but references can make it exponential. Each takes a thread and perhaps a
worker, so only so many run at once. One that passes the quick deadline starts again as one of the few slow ones."""

SLICE_UNITS = 2000
REST_FACTOR = 4
"""Reading a large request takes turns with the model: a time slice of this many units of work, which is a few
milliseconds, and then a rest this many times as long."""

INTAKE_SLICES = (1, 8, math.inf)
"""The time slices that each intake thread gives a request before it starts again on the next thread. So a small
request never waits behind a large one."""

TOKEN_BYTES = 5
PROMPT_SLICE = 8192
PROMPT_CUT_TOKENS = 64
"""Prose has under this many bytes for each token. A text with more for each token of the context is counted in slices
of this many characters before it is tokenised whole, and a cut between two is taken to add this many tokens at most."""

COUNTED_TOKENS = 2**21
"""`count_tokens` refuses a longer text. No context is so long, and tokenising takes about a kilobyte for each token."""

PIECE_TOKENS = 1536
LIST_PIECE_TOKENS = 320
OVERLAP_SHARE = 1 / 8
"""`extract` reads a document in pieces of this many tokens, each with this share more from the next. Single fields are
best read together, but a small model lists only the first few items of a long text."""

PIECE_ANSWER_FACTOR = 2
FIRST_TRY_TOKENS = 160
LOOPING_ITEMS = 2
LEAST_PIECE_CHARACTERS = 64
"""A piece's answer may take this many times its tokens. A first try gets only so many, which shows most loops. A list
is in one when it has this many repeats too many. Any other piece that is cut off is cut again, down to this size."""

EXTRACTED_FIELDS = 10_000
"""A piece's schema spells out each field that lies outside a list, so references could multiply them without end."""

PIECES_AT_ONCE = 128
"""Two full batches of a GPU, or the seats of several replicas."""

DOCUMENT_BYTES = 64 * MIB
FILES_AT_ONCE = 32
"""`maskloop extract` holds a whole file, and this many files at a time. One of this size takes a CPU a day."""

LAYOUT_ITEMS = 4
LAYOUT_SHARE = 0.6
LAYOUT_COVER = 1 / 4
SECOND_LOOK_CHARACTERS = 240
"""A list has a layout if this many of its items, and this share, stand alike in their lines. If they cover this share
of the lines that look so, the model is asked again about this much text from each of the others."""

PROGRESS_DELAY_SECONDS = 2.0
"""A job that ends sooner shows no bar."""

WHITESPACE_RUN = 32
"""The longest run of flexible whitespace. It allows deep indentation, but stops a model that only wants spaces."""

DIGIT_RUN = 64
"""The most digits on each side of a point. It allows any ordinary number, but stops a model that only wants digits."""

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
"""The deepest nesting of blocks that are marked by indentation. The grammar grows with the square of this."""

LARK_TEMPLATES = 10_000
"""The most uses of templates with different arguments. One that calls itself with a longer argument never ends."""

SLOW_STATES = 100
SLOW_CASES = 200
"""`check` warns of more states than this that each try most of the vocabulary, and of more cases for one value."""

SCHEMA_CASES = 32
SCHEMA_WORK = 20_000
"""The cases that a schema's logic may make of one value, and how many may be examined in all. Masks follow every
case at once."""

COUNTER_STATES = 2000
"""The states that counting keys, or the items that "contains" asks for, may take."""

SOURCE_CHARACTERS = 4 * MIB
SOURCE_CACHE_CHARACTERS = MIB
"""The longest source of quotes, which is past any context; and how much of the latest sources a worker keeps indexed
for each grammar. An index takes some 20 bytes for each character."""

PATTERNED_QUOTE_BYTES = 512
PATTERNED_QUOTES = 2**23
"""All the pieces that match a quote's pattern are listed. So such a quote may be only this much longer than the
pattern's shortest match, and a source may have only this many. That is 30,000 tokens under the loosest pattern."""

RULE_CACHE_BYTES = 32 * MIB
"""Masks of the rules that grammars have in common, such as strings and numbers, in each worker."""

PATTERN_SECONDS = 2.0
"""The time allowed for one match of a pattern that no automaton can decide, since that can backtrack for ever."""

MASK_LEAD_SECONDS = 0.001
"""How long a pass waits for each of its masks first, but no longer in all than for drafts. One that is in time can
narrow the output head, or show an answer to be over."""

MASK_GRACE_SECONDS = 0.005
"""How long a step waits for a late mask before its row sits out."""

MASK_SECONDS = 30.0
"""When a late mask fails its row. The first mask of a very large enum takes seconds."""

REQUESTS = 4096
"""One runtime holds this many requests, waiting or running. Inboxes are unbounded, so this is what bounds them."""

UNREAD_CHUNKS = 64
"""A stream's row pauses when its reader is this far behind, and resumes when half have been read."""

READ_AHEAD_BATCHES = 2
READ_AHEAD_BYTES = 256 * MIB
"""`generate_many` and `maskloop batch` hold this many prompts for each seat: a full batch, and the next one ready.
They stop reading sooner if the prompts that they hold reach this size, so more seats can't exhaust the memory."""

BATCH_LINE_BYTES = 16 * MIB
"""One line of a batch: room for a million-token prompt and the largest constraint."""

FINGERPRINT_WHOLE_BYTES = 64 * MIB
FINGERPRINT_STRIDE_BYTES = MIB
FINGERPRINT_SAMPLE_BYTES = 4096
"""A batch knows its model by a hash of its files. Of a larger file it reads one sample in each stride, which meets
every large matrix and takes a small part of the time of loading. Records store the hash, so these must never change."""

BATCH_REMARKS = 100
BATCH_REPORT_SECONDS = 30.0
"""The failed lines, and the ignored keys, that a batch names on standard error; and how often it reports its
progress to a log. A night's run leaves one that can still be read."""

BATCH_CONFUSIONS = 5
TABLE_NAMES_SHOWN = 20
"""The confusions that `--expected` prints for each field, and the columns that a message lists: a screen's worth."""

TABLE_SAMPLE_BYTES = 64 * 1024
TABLE_HEADER_ROWS = 30
"""A table's kind and its header are looked for in this much of its start, which leaves room for a report's titles.
JSON and Parquet are read in pieces of the same size."""

TABLE_COLUMNS = 16_384
"""The different keys that the objects of one table may have, which is the columns that a spreadsheet has."""

TABLE_FIELDS = 1000
TABLE_FIELD_DEPTH = 4
"""An answer is split into this many columns, from objects this deep; the rest stays JSON. A small schema whose
definitions share others can describe millions."""

TABLE_BATCH_ROWS = 4096
TABLE_BATCH_BYTES = 16 * MIB
"""Parquet is held, and its row groups are written, in at most this many rows and about this size."""

PREFILL_TOKENS_CPU = 128
PREFILL_TOKENS_GPU = 1024
"""One step takes this many tokens of prompts. Running streams and cancellations wait for at most this much work."""

IMAGES = 64
IMAGE_BYTES = 64 * MIB
IMAGES_BYTES = 256 * MIB
"""A request's images, the file of one, and all their files together."""

IMAGE_PIXELS = 64_000_000
"""A picture as it is stored. It holds a phone's photo of 50 megapixels, and takes about a second to decode."""

IMAGE_ASPECT = 200
"""A picture's long side over its short one. Qwen's processors have this limit too."""

IMAGE_PIXELS_LOW = 512 * 512
IMAGE_PIXELS_CPU = 1024 * 1024
IMAGE_PIXELS_GPU = 2048 * 2048
"""What a picture is scaled to at most: with the detail "low", and by default on each device. A tower's time grows at
least as fast as the pixels do. With the detail "high" the only limit is the model's own."""

TOWER_PATCHES_CPU = 256
TOWER_PATCHES_GPU = 1024
"""The patches in one piece of a tower's work. A step takes at least one piece, so streams may wait for that long."""

KEPT_FEATURE_TOKENS = 8192
KEPT_FEATURE_BYTES = 128 * MIB
"""The tower's latest results are kept, for so many tokens or in so many bytes. They count as part of the weights."""

WATCHED_PREFILL_SHARE = 1 / 32
WATCHED_PREFILL_STEPS = 16
"""A stream's reader sees every gap. So while streams decode, a step takes only this share of its prompt
tokens for each stream, plus enough to finish the longest prompt in this many steps, and half of them at most."""

NUCLEUS_TOKENS = 1024
NUCLEUS_GROWTH = 4
"""`top_p` examines this many of the likeliest tokens, which spares it a sort of the vocabulary. If they are too few, it
draws again with this many times more, so the result is always exact."""

SAMPLED_POSITIONS_CPU = 4
"""A CPU samples this many positions at a time, so that their logits stay in its cache."""

DRAFT_TOKENS = 24
"""The longest draft: a long key and its value. Few guesses hold for longer."""

DRAFT_SOURCE_BYTES = 256 * KIB
"""Guesses are copied from this much of the latest text, so that the time to search it has a bound."""

DRAFT_SECONDS = 0.02
DRAFT_DEADLINE_SECONDS = 1.0
"""A draft stops growing once its masks have taken this long, since any of them may go unused. One that passes the
deadline is given up, and its grammar has none for REFUSAL_SECONDS."""

DRAFT_LEAD_SHARE = 0.5
"""The part of its own time that a pass waits for drafts. A row whose last was later isn't waited for."""

REPAIRS = 100
REPAIR_TOKENS = 2048
"""How many times one answer may be sent back for repair, and how many tokens it may lose in all, before it fails.
Those tokens don't count towards `max_tokens`."""

BRANCHES = 6
BRANCH_TOKENS = 8
"""The prefixes that a value's search expands in one pass, and the most tokens that each may add to that pass. A CPU
runs this many branches in little more than the time of one."""

SEARCH_ROUNDS = 24
LISTED_ROUNDS = 96
SEARCH_FANOUT = 24
LISTED_FANOUT = 256
"""The most passes that the search for one value may take, and how many of the likeliest tokens it keeps at each
position. SEARCH_ is for a date or the like, and LISTED_ for a member of an enum. A `Choice` is searched to its end."""

BANNING_BIAS = -100
"""OpenAI's clients ban a token with this. No respelling uses one that has it."""

ENDING_MASKS = 48
"""When masks make a value run on past where the model would end it, this many are tried to find a shorter ending."""

SEARCHED_OPTIONS = 4096
"""A `Choice` with more is searched as an enum is, since spelling each option would take longer than the answer."""

KEPT_CHOICES = 16
"""Scores are kept for this many recent choices, so that a prompt's samples that are still queued can reuse them."""

KEPT_CALIBRATIONS = 256
"""`classify` keeps the model's bias for this many recent sets of labels. Each is one number for each label."""

CALIBRATED_LABELS = 12
"""To measure the bias, `classify` scores a text for at most this many labels. Each text is scored against every label,
so with no limit the cost would grow as the square of their number."""

CLASSIFY_REQUESTS = 8
"""One call to `classify` has this many requests open at most, so that hundreds of labels don't fill the runtime."""

SCORED_DESCRIPTION_WORDS = 12
"""`classify` scores each label's description as an answer, for every text, and so takes only its first words for that.
The prompt shows all of it."""

SHARED_ROUNDS = 4
"""A search that reuses other samples' results needs no pass, so it yields to the batch after this many rounds. Each
takes about a millisecond."""

VALUE_TOKENS = 32
"""A longer value is searched and held back in pieces of this length, unless it is a member of a list. A sentence
that is read for its one value may be as long."""

OWN_VALUE_TOKENS = 16
"""The tokens for which the model may write a value in its own form, with no mask, before an allowed one is sought."""

OWN_QUOTE_TOKENS = 24
ALIGNED_PLACES = 24
ALIGNED_PIECES = 4
"""A model that leaves the source writes this many more tokens with no mask. They are compared with the source at this
many places, and this many of the nearest pieces are tried against the masks."""

SKIPPED_QUOTES = 2
"""A list ends when the model has written one more than this many items in a row that the source lacks."""

WANTED_TOKENS = 48
"""The most tokens that are generated to report what the model wanted, for each value that was overruled."""

LAST_REPAIRS = 0.25
"""Once only this share of REPAIRS or of REPAIR_TOKENS is left, an array that repeats an item is ended, if it may be."""

NEAR_MULTIPLES = 16
"""When a number breaks `multipleOf`, this many multiples on each side of it are tried in its place."""

CLOSING_BYTES = 32 * KIB
"""An ending longer than this is assumed to need a token for each byte, since counting takes a parser state a byte."""

CLOSING_BEAM = 4
CLOSING_WALKS = 256
CLOSING_STATES = 20_000
"""The beam search for an ending with fewer tokens than the one with fewest bytes: its width, the states that it may
expand, and the states that the parser may hold. That comes to a second or two."""

VALID_ENDING_BYTES = 40
VALID_ENDING_WORK = 20_000
"""The search for an ending that also passes the rules which masks can't enforce: how many other bytes it tries at one
place, and how many it reads in all."""

AMPLE_ROOM = 16
"""With this many tokens left for each byte of the shortest ending, a stream is sent on without that search."""

PREFIXES = 32
PREFIX_SHARE = 1 / 4
"""This many caches are kept after their requests, in this part of the budget: few programs want all their memory spent
on prompts that may not come back. The most useful cache may be larger, as a long conversation's is."""

LEAST_PREFIX = 16
"""A row starts from another cache only to save this many tokens, or half its prompt. Fewer are quicker to compute."""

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
Reading what is free takes under a millisecond."""

DRIFT_SHARE = 1 / 8
MOST_LOSS = 2
"""If memory was short from the start, this part of what was free may go before the budget shrinks, since Python's
own objects take some. After that the budget loses at most MOST_LOSS bytes for each byte that goes."""

ESTIMATE_TRUST = 0.8
"""A model is refused before its download only if even this part of its estimated weights can't fit."""

KEEP_ALIVE_SECONDS = 300.0
"""One of several models is unloaded after it has been idle this long, as in Ollama."""

MODEL_TURN_SECONDS = 2.0
MODEL_TURN_LOADS = 4
MODEL_LINGER_SECONDS = 0.25
"""A model in use keeps its room from a waiting one for this long, or for this many times as long as it took to load, so
that busy models spend little of their time loading. It counts as in use for a moment after a request, since that
client's next one is most likely on its way."""

ROOM_FACTOR = 1.25
ROOM_LOGITS = 32
"""Until a model has loaded, a request is taken to need this many times its cache, and so many copies of the logits."""

LOADING_SHARE = 1 / 8
LOADING_BYTES = 512 * MIB
"""A load holds a layer or two in both their forms. That is taken to be this part of the weights, and this at most."""

LEAST_SHARE_FACTOR = 1.25
AMPLE_SHARE_FACTOR = 2
"""A model's share of the budget must be this many times what its rows claim, to cover the slack. Where there is enough
it is the second figure, which leaves room for drafts, searches and larger chunks of prompt."""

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
"""SizingActor hears of a row's growth once in this many tokens, which keeps it asleep through most steps."""

RUN_TOKENS = 32
"""A row may gain this many tokens in one run of steps. Planning then costs each step little, and with GROWTH_REPORT and
a draft it is still within GROWTH_AHEAD, so no row passes its claim before SizingActor hears of it."""

SIMULATED_ROWS = 16
"""The seats of a simulation or a test that asks for no other number. A real runtime takes its own from the device."""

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
"""These are far past any real model's config, table of tensors, or description from Ollama."""

HUB_SECONDS = 10.0
"""The wait for the Hub's first answer about a model that isn't cached. Its own client waits this long for each file."""

REASON_CHARACTERS = 600
"""How much is shown of a library's reason why a model can't be loaded. Some reasons list every tensor."""

PROBE_SECONDS = 10.0
"""The wait for an answer from Ollama, or from the GPU's driver."""

STOP_STRINGS = 64
STOP_STRING_BYTES = 1 * KIB
"""Each stop string is searched for after each token, on the model's thread."""

TOOLS = 512
TOOL_CALLS = 32
"""The tools of one request, and the calls in one reply: an end to a model that only wants to call."""

TEMPLATE_VARIABLES_BYTES = 1 * MIB
TEMPLATE_VARIABLES_DEPTH = 32
"""`chat_template_kwargs` may hold documents, but no template reads more than a few levels into them."""

THINKING_TOKENS = {"low": 512, "medium": 2048, "high": None}
"""The thinking tokens that each level of `think` allows a model whose template has no levels of its own."""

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

KERNEL_CHUNK = 64
"""The kernel is compiled for this number: the tokens in a page of its cache, and the weights that it rotates and scales
together. `quantize` leaves a matrix whose inputs aren't a multiple of it, or whose outputs are fewer."""

MLX_GROUPS = {4: 32, 8: 64}
"""The weights that share a scale when MLX quantises to each width. It has no calibration, so at 4 bits its groups are
half their usual size, which keeps it as close to the whole model as llama.cpp's Q4_0."""

CALIBRATION_TOKENS = 32
"""The length of each of the two rows that calibrate 4 bits. Longer ones slow a load, and gain little."""

KERNEL_SLAB_BYTES = 256 * MIB
"""Address space that packed matrices share. Only what they fill takes memory, to the next huge page."""

IMAGE_BODY_BYTES = 32 * MIB
LARGE_BODIES = 32
"""If a model sees images, the default limit on a body is this one, which holds a few photos. Only so many bodies that
need it may be open at once."""

BODY_BYTES = 4 * MIB
BODY_VALUES = 250_000
MESSAGES = 10_000
BIASES = 10_000
"""An HTTP body may hold about a million tokens. It is parsed on the event loop, where each value takes time."""

STORE_BYTES = 64 * MIB
STORE_SECONDS = 24 * 3600.0
"""The responses that a later request may refer to. That is room for hundreds of agents' conversations, each kept for
this long after its last use, so that one survives a night."""

STORED_OBJECT_BYTES = 512
STORED_CALLER_BYTES = 64 * KIB
"""What the store counts for the objects around each text, and for each caller. The second also bounds the number of
callers, among whom each eviction looks for the largest."""

REPLY_PIECE_BYTES = 128 * KIB
WRITTEN_TOKENS = 16_384
"""A longer reply is written in pieces of this size, each about a millisecond's work. The JSON of this many tokens is
kept, since the same few thousand are the alternatives of most logprobs."""

OPEN_REQUESTS = 1024
CHOICES = 128
"""The answers in progress over HTTP, several times the most seats; and those that one request may ask of OpenAI."""

BACKLOG = 2048
OPEN_FILES = 10_240
"""Room for a burst of more clients than OPEN_REQUESTS, so that each is told to retry. macOS allows no more files."""

RETRY_SECONDS = 1
"""The Retry-After of a refusal. A full batch ends a request about this often."""

BODY_SECONDS = 60.0
"""How long a client that has stopped sending may hold its place."""

IDLE_CONNECTION_SECONDS = 120
"""An idle connection is kept for longer than routers and clients keep it, or they would send on one that is closing.
A client that reads nothing for this long is dropped too."""

GRACE_SECONDS = 30.0
FAREWELL_SECONDS = 2.0
"""After SIGTERM, the wait for open requests to finish, and then the wait for the errors of the rest to be sent."""

DETOKENIZED_BYTES = 4 * MIB
"""The text that one request may get from /detokenize. A small body of long tokens could ask for far more."""

SHORT_COUNT_CHARACTERS = 64 * KIB
"""The daemon counts the tokens of one longer call at a time, and of one shorter call beside it. So a long text, which
takes seconds and much memory, doesn't hold up the few pages that a job measures."""

CONNECT_SECONDS = 5.0
"""A client's wait for a connection, and for the list of models. It allows for two lost packets."""

PROBE_AFTER_SECONDS = 15
PROBE_EVERY_SECONDS = 5
LOST_PROBES = 4
"""An answer may take any time, so only TCP's probes can tell a client that the server's machine has gone."""

FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 2.0
RETRY_AFTER_SECONDS = 30.0
"""The pause before a dropped request is sent again doubles from the first of these to the second. It comes on top of
the server's Retry-After, which is believed up to the third."""

FIRST_PATIENCE_SECONDS = 0.2
PATIENCE_SECONDS = 10.0
BULK_PATIENCE_SECONDS = 60.0
FULL_PATIENCE_SECONDS = 600.0
"""How long a dropped request is tried again. An address that has never answered is most likely wrong. One call waits
for a router to notice a lost replica. Bulk work waits for a daemon to restart, and for others' work to make room."""

CONNECTIONS = 1024
IDLE_CONNECTIONS = 16
"""A client's requests in flight, which also take at most half of its process's files; and the sockets that it keeps."""

LEAST_IN_FLIGHT = 128
"""A bulk call over HTTP keeps at least this many requests open. A router that favours cached prompts turns to a second
replica only when the first has some 64 more."""

REPLICA_SECONDS = 300.0
"""A replica's seats count towards a bulk call's requests in flight for this long after its last answer."""

ROUTED_CHARACTERS = 1024
"""A router is shown this much of the system prompt and of the first message, to tell which replica has them cached."""
