"""The runtime inside a small budget, with MLX's own count of its memory, and the decoder's mappings, as oracles."""

import asyncio
import gc
import json
import math
import weakref
from contextlib import asynccontextmanager
from unittest import mock

import mlx.core as mx
import pytest

from maskloop import BudgetError, Choice, ContextError, ModelError, Regex, Runtime, limits
from maskloop.engine.backends.cpu import cache as blocks
from maskloop.engine.backends.cpu.decoder import Decoder
from maskloop.engine.backends.cpu.memory import pages
from maskloop.engine.backends.mlx import measure
from maskloop.engine.backends.mlx.forward import MlxForward
from maskloop.engine.loop import Engine
from maskloop.engine.masks import MaskChannel
from maskloop.engine.model import files, loading
from maskloop.sizing.model.cache import Cache, Layer
from tests.conftest import needs_kernel
from tests.support import tiny

pytestmark = pytest.mark.usefixtures("shared_workers")

MIB = 2**20
TOKEN = 8 * 2 * 2 * 32 * 4
"""One token of the `deep` model, in a float32 cache."""
PAGED_TOKEN = 8 * 2 * 2 * (32 + 1) * 2
"""The same in the decoder's, where a key or a value has 16 bits and a scale."""
ENDLESS = {"raw": True, "logit_bias": {tiny.EOS: -math.inf, tiny.END: -math.inf}}


class Mapped:
    """Counts the bytes of the decoder's cache blocks, from when each is mapped until it is unmapped."""

    def __init__(self):
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    @property
    def now(self):
        return sum(self.live.values())

    def __call__(self, size):
        memory = mapping = pages(size)
        while not isinstance(mapping, memoryview):
            mapping = mapping.base
        self.live[mapping.obj] = size
        self.peak = max(self.peak, self.now)
        return memory


def held():
    return mx.get_active_memory() + blocks.pages.now


def around_passes(monkeypatch, around):
    for kind in (MlxForward, Decoder):
        monkeypatch.setattr(kind, "forward", lambda *given, call=kind.forward: around(call, *given))


@asynccontextmanager
async def within(folder, budget, **options):
    """A runtime with this budget. Leaving it checks that it never held more."""
    memory = math.ceil((files.find(folder).plan.weights.bytes + budget) / limits.MEMORY_SHARE)
    async with Runtime.open(folder, memory=memory, **options) as runtime:
        gc.collect()
        before = mx.get_active_memory()
        with mock.patch.object(blocks, "pages", Mapped()) as mapped:
            yield runtime
        assert runtime.stats().budget_bytes == pytest.approx(budget, rel=0.1)
        assert mx.get_peak_memory() - before + mapped.peak <= runtime.stats().budget_bytes


@pytest.fixture
def token(path):
    return PAGED_TOKEN if path == "cpu" else TOKEN


@pytest.fixture
def chunks(monkeypatch):
    """The tokens of each row in each pass."""
    passes = []

    def watched(call, forward, segments):
        passes.append([len(segment.tokens) for segment in segments])
        return call(forward, segments)

    around_passes(monkeypatch, watched)
    return passes


@pytest.mark.parametrize(
    ("template", "added"),
    [
        (tiny.TEMPLATE, 9),
        ("{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}", 15),
        ("<turn>Be brief.<end>{% for m in messages %}{{ m.content }}{% endfor %}", 11),
    ],
)
async def test_a_prompt_one_token_too_long_is_refused_with_both_sizes(tmp_path, template, added):
    async with Runtime.open(tiny.save(tmp_path, template=template), context=100) as runtime:
        with pytest.raises(ContextError, match=r"has 101 tokens.* context of 100"):
            await runtime.generate("x" * (101 - added))
        usage = (await runtime.generate("x" * (99 - added))).usage
        assert (usage.prompt_tokens, usage.completion_tokens) == (99, 1)


async def test_every_expert_counts_and_the_model_is_refused_before_it_loads(tmp_path, monkeypatch):
    changes = {"num_local_experts": 64, "num_experts_per_tok": 1}
    folder = tiny.save(tmp_path, tiny.model("mixtral", **changes), tiny.config("mixtral", **changes))
    monkeypatch.setattr(loading, "loaders", lambda *_, **__: pytest.fail("it began to load"))
    with pytest.raises(BudgetError, match=r"needs 9,\d{3},\d{3} bytes.* 8,500,000 bytes .*are free") as refusal:
        await Runtime.open(folder, memory="10MB").__aenter__()
    assert isinstance(refusal.value, ModelError)


async def test_a_model_that_clearly_cannot_fit_is_refused_before_its_download(tmp_path, monkeypatch):
    def download(name, revision, part):
        assert part == "config"
        (tmp_path / "config.json").write_text(json.dumps(tiny.config("llama", hidden_size=2**20)))
        return tmp_path

    monkeypatch.setattr(files, "_download", download)
    with pytest.raises(BudgetError, match="needs about"):
        await Runtime.open("nobody/huge", memory="1GiB").__aenter__()


async def test_a_setting_that_only_sizing_reads_never_stops_a_model_from_loading(tmp_path):
    async with Runtime.open(tiny.save(tmp_path, settings=tiny.config("llama", num_experts=-1))) as runtime:
        assert runtime.stats().context == 512


@pytest.mark.parametrize(
    ("path", "serves"),
    [("mlx", False), *(pytest.param("cpu", serves, marks=needs_kernel) for serves in (False, True))],
    indirect=["path"],
)
async def test_a_prompt_whose_peak_does_not_fit_runs_in_smaller_chunks(deep, path, chunks, monkeypatch, serves):
    monkeypatch.setattr(loading.family, "serves", lambda _: serves)
    async with within(deep, 1230 * PAGED_TOKEN if serves else 1400 * TOKEN) as runtime:
        conversation = ""
        while len(conversation) < 1000:
            conversation += "x" * 250
            await runtime.generate(conversation, max_tokens=5, **ENDLESS)
        chunks.clear()
        assert (await runtime.generate("z" * 1020, max_tokens=1, **ENDLESS)).usage.prompt_tokens == 1020
    sizes = [size for (size,) in chunks]
    assert sum(sizes) == 1020
    assert 1 < sizes[-2] < sizes[0]


async def test_work_that_can_never_fit_is_refused_at_once_with_the_numbers(deep, chunks, token):
    async with within(deep, 700 * token) as runtime:
        async with runtime.stream("a", **ENDLESS):
            with pytest.raises(BudgetError, match=r"600 tokens needs [\d,]+ bytes.* is [\d,]+ bytes.* 512 tokens"):
                await runtime.generate("x" * 600, raw=True)
            with pytest.raises(BudgetError, match="lower max_tokens to 412"):
                await runtime.generate("x" * 100, raw=True, max_tokens=1000)
        result = await runtime.generate("x" * 500, **ENDLESS)
        assert (result.finish_reason, result.usage.completion_tokens) == ("length", 12)


async def test_a_limit_is_met_or_refused_where_only_the_work_space_is_lacking(deep, token):
    async with within(deep, 4170 * token) as runtime:
        assert runtime.stats().context == 4096
        with pytest.raises(BudgetError, match="lower max_tokens to 3,"):
            await runtime.generate("x", raw=True, max_tokens=4090)
        assert (await runtime.generate("x", output=Regex("a"), max_tokens=10**6)).value == "a"


def test_a_sliding_model_can_use_most_of_its_automatic_context(tmp_path):
    shape = {"num_hidden_layers": 12, "max_position_embeddings": 100_000, "head_dim": 256}
    tiny.save(tmp_path, tiny.model("gemma3_text", **shape), tiny.config("gemma3_text", **shape))
    loaded = loading.load(files.find(tmp_path, memory=256 * MIB))
    assert loaded.budget.longest(100_000) > 0.85 * loaded.plan.context().tokens


async def test_a_model_that_computes_its_own_attention_stays_inside_the_budget(tmp_path):
    shape = {"num_attention_heads": 16, "max_position_embeddings": 2048}
    tiny.save(tmp_path, tiny.model("gemma2", **shape), tiny.config("gemma2", **shape))
    async with within(tmp_path, 6 * MIB) as runtime:
        assert (await runtime.generate("x" * 700, raw=True, max_tokens=1)).usage.prompt_tokens == 700


async def test_memory_comes_back_after_a_burst_and_a_failed_prefill(deep, token, monkeypatch):
    def failing(call, forward, segments):
        logits = call(forward, segments)
        if any(ord("!") in segment.tokens for segment in segments):
            raise MemoryError
        return logits

    around_passes(monkeypatch, failing)
    async with within(deep, 1000 * token) as runtime:
        idle = held()
        prompts = ["a" * 600, "b" * 500 + "!" * 100, "c" * 600]
        burst = (runtime.generate(prompt, raw=True, max_tokens=2) for prompt in prompts)
        outcomes = await asyncio.gather(*burst, return_exceptions=True)
        assert [isinstance(outcome, ModelError) for outcome in outcomes] == [False, True, False]
        assert (await runtime.generate("d", max_tokens=2, **ENDLESS)).usage.completion_tokens == 2
        assert runtime.stats().cache_bytes == 0
        assert held() - idle < 300 * token  # The last row is closed by the step after it.


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5"])
async def test_open_ended_rows_run_together_and_eviction_changes_nothing(
    tmp_path, monkeypatch, chunks, architecture, path
):
    for name in ("CACHE_BLOCK", "GROWTH_AHEAD", "GROWTH_REPORT", "LEAST_CHUNK"):
        monkeypatch.setattr(limits, name, 8)
    shape = {"head_dim": 64, "num_key_value_heads": 4, "num_hidden_layers": 4}
    folder = tiny.save(tmp_path, tiny.model(architecture, **shape), tiny.config(architecture, **shape))

    def ask(runtime, seed):
        output = Regex("[a-z ]{90}") if seed % 2 else None
        return runtime.generate("abc" * 2 + "x" * (seed // 2), output=output, temperature=1, seed=seed, **ENDLESS)

    async with Runtime.open(folder, context=100) as runtime:
        expected = [(await ask(runtime, seed)).text for seed in range(6)]
    chunks.clear()
    async with within(folder, 2 * MIB, context=100) as runtime:
        assert [result.text for result in await asyncio.gather(*(ask(runtime, seed) for seed in range(6)))] == expected
        assert runtime.stats().evictions > 0
    assert max(map(len, chunks)) >= 3


async def test_a_measurement_corrects_an_estimate_that_was_too_low(deep, monkeypatch, chunks):
    monkeypatch.setattr(loading.device, "default_backend", lambda: "mlx")
    for name in ("_ACTIVATIONS", "_SCORES"):
        monkeypatch.setattr(measure, name, getattr(measure, name) / 8)
    async with within(deep, 1400 * TOKEN) as runtime:
        estimated = runtime._host._batch.budget.cost.work(128, 128)
        await runtime.generate("a" * 128, max_tokens=1, **ENDLESS)
        assert runtime._host._batch.budget.cost.work(128, 128) > 1.2 * estimated
        await runtime.generate("z" * 1020, max_tokens=1, **ENDLESS)


async def test_a_cache_that_is_larger_than_its_estimate_admits_fewer_tokens(deep, monkeypatch, token):
    half = Cache((Layer(token // 16),) * 8)
    for estimate in (measure.estimate, measure.estimate_decoder):
        monkeypatch.setattr(loading, estimate.__name__, lambda _, *given, f=estimate, **named: f(half, *given, **named))
    async with within(deep, 700 * token) as runtime:
        await runtime.generate("a", max_tokens=1, **ENDLESS)
        with pytest.raises(BudgetError):
            await runtime.generate("x" * 800, max_tokens=1, **ENDLESS)


@pytest.mark.parametrize(
    ("memory", "setting", "options", "expected"),
    [
        (40 * MIB, "", {}, 8192),
        ("40MiB", "0", {"context": 0}, 8192),
        ("8MiB", "", {}, 4096),
        ("1000TiB", "", {}, 16_384),
        ("40MiB", "5000", {}, 5000),
        ("40MiB", "5000", {"context": 300}, 300),
    ],
)
async def test_the_runtime_chooses_its_context_as_sizing_does(deep, monkeypatch, memory, setting, options, expected):
    monkeypatch.setenv("MASKLOOP_CONTEXT", setting)
    async with Runtime.open(deep, memory=memory, backend="mlx", **options) as runtime:
        assert runtime.stats().context == expected


async def test_steps_count_the_models_passes_and_not_the_waits_for_a_mask(deep, chunks, monkeypatch):
    polled, step = [], Engine._step
    monkeypatch.setattr(Engine, "_step", lambda *given: polled.append(given) or step(*given))
    monkeypatch.setattr(
        MaskChannel, "take", lambda self, take=MaskChannel.take: take(self) if len(polled) % 4 == 0 else None
    )
    async with Runtime.open(deep, drafts=False) as runtime:
        chunks.clear()
        await runtime.generate("go", raw=True, output=Regex("[a-z]{9}"))
        assert runtime.stats().steps == len(chunks) < len(polled) / 2


async def test_choices_on_a_sliding_window_stay_within_the_estimate(tmp_path, path, shared_workers):
    folder = tiny.save(tmp_path, tiny.model("gemma3_text"), tiny.config("gemma3_text"))
    async with Runtime.open(folder, drafts=False) as runtime:
        for n in range(1, 8):
            prompt = f"{n} is a number, and more. " * n
            await runtime.generate(prompt, output=Choice(["ab", "abcd", "true", "tree"]), confidence=True)
        assert runtime._host._batch.budget.cost.cache_scale == 1
