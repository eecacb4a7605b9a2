"""The arithmetic and the probes, with no model."""

import math
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskloop import ContextError, ModelError
from maskloop.sizing import cache_for, choose_context, converge, device, memory_budget, output_budget
from maskloop.sizing.context import answer_room
from maskloop.sizing.units import parse_bytes

GIB = 2**30
SEVEN_B = {"num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4, "hidden_size": 3584}
SLIDING = SEVEN_B | {"model_type": "gemma3_text", "head_dim": 128, "sliding_window": 1024, "sliding_window_pattern": 4}

maybe_tokens = st.none() | st.integers(0, 300_000)


@pytest.mark.parametrize(
    ("changes", "dtype", "expected"),
    [
        ({}, "bfloat16", 57_344),
        ({}, "float32", 114_688),
        ({}, "q8_0", 28 * 1024 * 34 // 32),
        ({}, "Q4_0", 28 * 1024 * 18 // 32),
        ({"head_dim": 64}, "f16", 28_672),
        ({"head_dim": None, "hidden_size": 3584.0}, "f16", 57_344),
        ({"num_key_value_heads": None}, "f16", 7 * 57_344),
        ({"sliding_window": 4096, "model_type": "mistral"}, "f16", 57_344),
        ({"text_config": {"num_hidden_layers": 14}, "vision_config": {"num_hidden_layers": 9}}, "f16", 28_672),
    ],
)
def test_a_token_costs_its_keys_and_values_in_every_layer(changes, dtype, expected):
    cache = cache_for(SEVEN_B | changes, dtype)
    assert (cache.bytes_per_token, cache.bytes(8192)) == (expected, 8192 * expected)


def test_a_sliding_layer_stops_growing_at_its_window():
    cache = cache_for(SLIDING)
    assert [cache.bytes(tokens) for tokens in (512, 8192)] == [512 * 57_344, 2048 * (7 * 8192 + 21 * 1024)]
    assert cache.fit(cache.bytes(8192)) == 8192
    assert cache_for(SLIDING | {"sliding_window_pattern": 99}).fit(GIB) == math.inf


@pytest.mark.parametrize("config", [{}, {"num_hidden_layers": 4}, SEVEN_B | {"num_attention_heads": 0}])
def test_missing_dimensions_are_unknown_and_not_zero(config):
    assert cache_for(config) is None


@pytest.mark.parametrize("value", ["28", -1, 2.5, True, {}, 10**9, float("nan")])
def test_a_bad_dimension_is_refused_by_name(value):
    with pytest.raises(ModelError, match="layers"):
        cache_for(SEVEN_B | {"num_hidden_layers": value})


def test_eight_gibibytes_hold_about_thirty_thousand_tokens_of_a_seven_billion_model():
    fit = cache_for(SEVEN_B).fit(memory_budget(8 * GIB, 5_600_000_000))
    assert choose_context(window=131_072, fit=fit).tokens == 28_672
    assert memory_budget(GIB, 5_600_000_000) == 0


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"window": 9000, "fit": 5000, "override": 100, "setting": 200, "cloud": True}, (100, "override")),
        ({"window": 200_000, "override": 0, "setting": 200, "cloud": True, "cap": 5000}, (200_000, "cloud")),
        ({"setting": 200, "cloud": True}, None),
        ({"window": 9000, "fit": 5000, "setting": 200}, (200, "config")),
        ({"window": 9000, "setting": 20_000}, (9000, "config")),
        ({"window": 131_072, "fit": 29_670, "setting": 0, "cap": 0}, (28_672, "auto")),
        ({"window": 9000, "fit": 29_670}, (9000, "auto")),
        ({"window": 131_072, "fit": 29_670, "cap": 10_000}, (10_000, "auto")),
        ({"window": 131_072, "fit": 29_670, "cap": 100}, (4096, "auto")),
        ({"window": 131_072, "fit": 0}, (4096, "auto")),
        ({"window": 2000, "fit": 100}, (2000, "auto")),
        ({"fit": 50_000}, (49_152, "auto")),
        ({"window": 131_072, "fit": math.inf}, (131_072, "auto")),
        ({"fit": math.inf}, (32_768, "auto-fallback")),
        ({"window": 131_072}, (32_768, "auto-fallback")),
        ({"window": 2000}, (2000, "auto-fallback")),
        ({"window": 0}, None),
        ({}, None),
    ],
)
def test_the_context_follows_the_order_of_precedence(facts, expected):
    context = choose_context(**facts)
    assert (context and (context.tokens, context.source)) == expected


def test_a_context_that_was_asked_for_is_never_changed_in_silence():
    with pytest.raises(ContextError, match=r"8,193.*8,192"):
        choose_context(window=8192, override=8193)
    assert "20,000" in choose_context(window=8192, setting=20_000).label
    with pytest.raises(ValueError, match="override"):
        choose_context(override=-1)


@given(st.sampled_from([SEVEN_B, SLIDING]), st.lists(st.integers(0, 64 * GIB), min_size=2), maybe_tokens, maybe_tokens)
def test_more_memory_never_gives_less_context(config, memories, window, cap):
    fits = [cache_for(config).fit(memory_budget(memory, 5 * GIB)) for memory in sorted(memories)]
    contexts = [choose_context(window=window, fit=fit, cap=cap).tokens for fit in fits]
    assert contexts == sorted(contexts)


@given(st.integers(1, 300_000), maybe_tokens, maybe_tokens, maybe_tokens, st.booleans())
def test_the_context_never_passes_the_window(window, fit, setting, cap, cloud):
    assert 0 < choose_context(window=window, fit=fit, setting=setting, cap=cap, cloud=cloud).tokens <= window


@given(st.sampled_from([SEVEN_B, SLIDING]), st.integers(0, 64 * GIB))
def test_what_fits_is_the_most_that_the_budget_holds(config, budget):
    cache = cache_for(config)
    assert cache.bytes(cache.fit(budget)) <= budget < cache.bytes(cache.fit(budget) + 1)


@pytest.mark.parametrize(
    ("context", "overflow", "cost", "expected"),
    [
        (32_768, 1, 1000, 31_744),
        (32_768, 1_024_000, 1000, 31_744),
        (32_768, 1_024_001, 1000, 30_720),
        (5120, 1_024_000, 1000, 4096),
        (5120, 1_024_001, 1000, None),
        (32_768, 0, 1000, None),
        (32_768, -5, 1000, None),
        (32_768, 5, None, None),
        (32_768, 5, 0, None),
    ],
)
def test_a_spill_cuts_the_context_by_what_spilt(context, overflow, cost, expected):
    assert converge(context, overflow, cost) == expected


@given(st.integers(1, 300_000), st.integers(1, 200_000), st.integers(0, 16 * GIB))
def test_one_cut_settles_it(context, cost, room):
    smaller = converge(context, context * cost - room, cost)
    if smaller is None:
        assert context * cost <= room or room < 4096 * cost
    else:
        assert 4096 <= smaller < context
        assert smaller * cost <= room < (smaller + 1024) * cost
        assert converge(smaller, smaller * cost - room, cost) is None


@pytest.mark.parametrize(
    ("context", "prompt", "bounds", "expected"),
    [
        (8192, 1000, {}, 6936),
        (8192, 1000, {"cap": 0, "provider_max": 0}, 6936),
        (8192, 1000, {"cap": 100}, 100),
        (8192, 7000, {"cap": 4096}, 936),
        (8192, 8100, {"cap": 4096}, 512),
        (8192, 1000, {"provider_max": 2000}, 2000),
        (8192, 1000, {"cap": 4096, "provider_max": 300}, 300),
        (None, 1000, {}, None),
        (0, 1000, {"provider_max": 2000}, None),
        (None, 1000, {"cap": 4096}, 4096),
        (None, 1000, {"cap": 4096, "provider_max": 2000}, 2000),
    ],
)
def test_an_answer_gets_the_room_within_its_bounds(context, prompt, bounds, expected):
    assert output_budget(context, prompt, **bounds) == expected


def test_our_own_answers_need_no_margin():
    assert [answer_room(100, 60, cap) for cap in (None, 10, 500)] == [40, 10, 40]


def test_sizes_are_read_as_people_write_them():
    texts = ["8GiB", " 8 gib ", "8G", "8Gi", "8192MiB", "8589934592", "8589934592B", 8 * GIB, 8.0 * GIB]
    assert {parse_bytes(text) for text in texts} == {8 * GIB}
    assert [parse_bytes(text) for text in ("5.6GB", "500 mb", ".5GiB")] == [5_600_000_000, 500_000_000, GIB // 2]
    for bad in ["8", 8, "", "-8GiB", "8,5GB", "lots", "0GiB", True, math.nan, math.inf, "9" * 5000]:
        with pytest.raises(ValueError, match="such as '8GiB'"):
            parse_bytes(bad)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "max"}, (16, "system", 12)),
        (
            "0::/a/b",
            {"a/b/memory.max": "max", "a/memory.max": 4 * GIB, "a/memory.current": 3 * GIB}
            | {"a/memory.stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {GIB}\n"},
            (4, "cgroup", 3),
        ),
        ("0::/a", {"a/memory.max": 8 * GIB, "a/memory.high": 2 * GIB}, (2, "cgroup", 2)),
        (
            "5:cpu:/x\n4:memory:/docker/unseen\n0::/",
            {"memory/memory.limit_in_bytes": 4 * GIB, "memory/memory.usage_in_bytes": 3 * GIB}
            | {"memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}\n"},
            (4, "cgroup", 2),
        ),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, (16, "system", 12)),
    ],
)
def test_a_control_group_bounds_the_machines_memory(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=16 * GIB, available=12 * GIB))
    for name, text in ({"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}".strip() + "\n")
    memory = device.host_memory(tmp_path)
    assert (memory.total / GIB, memory.kind, memory.free / GIB) == expected


@pytest.mark.parametrize(
    ("info", "kind", "usable"),
    [
        ({"max_recommended_working_set_size": 20 * GIB, "memory_size": 32 * GIB}, "Metal", 17 * GIB),
        ({"total_memory": 80 * GIB, "free_memory": 79 * GIB}, "CUDA", 68 * GIB),
        ({"total_memory": 80 * GIB, "free_memory": 10 * GIB}, "CUDA", 9 * GIB),
    ],
)
def test_a_gpu_gives_its_own_memory(monkeypatch, info, kind, usable):
    monkeypatch.setattr(device, "on_gpu", lambda: True)
    monkeypatch.setattr(mx, "device_info", lambda: info)
    mx.clear_cache()
    assert (device.model_memory().kind, device.model_memory().usable) == (kind, usable)


def test_the_manuals_example_runs_and_imports_no_model_code():
    manual = (Path(__file__).parents[2] / "docs" / "sizing.md").read_text()
    script = manual.split("```python")[1].split("```")[0]
    script += "import sys; print(*{'mlx', 'numpy', 'anyio', 'pydantic'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout == b"\n"
