"""`maskloop size`, on folders and against a stand-in for Ollama. Its replies have the shape of Ollama 0.24's."""

import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from maskloop import limits
from maskloop.sizing import device
from tests.conftest import needs_kernel

GIB = 2**30
QWEN = {
    "model_type": "qwen2",
    **{"num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4, "hidden_size": 3584},
    **{"intermediate_size": 18_944, "vocab_size": 152_064, "max_position_embeddings": 131_072},
}
INFO = {"block_count": 28, "attention.head_count": 28, "attention.head_count_kv": 4, "embedding_length": 3584}


@pytest.fixture
def size(run):
    def size(*arguments):
        status, out, err = run(*arguments, "--json", command=("size",))
        assert (status, err) == (0, "")
        return json.loads(out)

    return size


@pytest.fixture
def qwen(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN))
    return str(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--memory", "80GiB"], (131_072, "auto", True)),
        (["--memory", "20GiB"], (52_224, "auto", True)),
        (["--memory", "20GiB", "--max-context", "10000"], (10_000, "auto", True)),
        (["--memory", "20GiB", "--context", "0"], (52_224, "auto", True)),
        (["--memory", "20GiB", "--context", "100000"], (100_000, "override", False)),
        (["--memory", "8GiB"], (4096, "auto", False)),
    ],
)
def test_a_config_alone_is_sized(size, qwen, arguments, expected):
    facts = size("--model", qwen, "--dtype", "bfloat16", *arguments)
    assert (facts["context"], facts["source"], facts["fits"]) == expected
    assert facts["kv_bytes_per_token"] == 57_344
    assert facts["weight_bytes"] == pytest.approx(2 * 7_615_616_512, rel=0.001)
    assert bool(facts["warnings"]) != facts["fits"]


@pytest.mark.parametrize(
    ("scheme", "gigabytes"),
    [
        ({"quantization": {"bits": 4, "group_size": 64}}, 4.28),
        ({"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}, 5.6),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": -1}}, 5.4),
        ({"quantization_config": {"quant_method": "compressed-tensors", "format": "pack-quantized"}}, 6.26),
        ({"quantization_config": {"quant_method": "fp8"}}, 15.2),
    ],
)
def test_quantised_weights_are_estimated_as_they_are_held(size, tmp_path, scheme, gigabytes):
    (tmp_path / "config.json").write_text(json.dumps(QWEN | scheme))
    assert size("--model", ".", "--dtype", "float16")["weight_bytes"] == pytest.approx(gigabytes * 1e9, rel=0.02)


def write_header(path, **tensors):
    """As long as its table: nothing else is ever read."""
    table = json.dumps(tensors).encode()
    path.write_bytes(len(table).to_bytes(8, "little") + table)


def test_headers_are_trusted_only_if_they_are_whole_and_sound(size, qwen, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "on_gpu", lambda: True)
    tensor = {"dtype": "F32", "shape": [10, 10], "data_offsets": [0, 400]}
    shards = [tmp_path / f"model-0000{n}-of-00001.safetensors" for n in range(2)]
    index = {"weight_map": {shard.stem: shard.name for shard in shards}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    write_header(shards[0], a=tensor, **{"vision_tower.a": tensor})
    assert size("--model", qwen)["weights_estimated"]
    for bad in ({"shape": ["4"]}, {"shape": [-4]}, {"data_offsets": [0, 1e999]}, {"dtype": 3}):
        write_header(shards[1], b=tensor | bad)
        assert size("--model", qwen)["weights_estimated"]
    write_header(shards[1], b=tensor)
    facts = size("--model", qwen)
    assert (facts["weight_bytes"], facts["weights_estimated"], facts["dtype"]) == (800, False, "float32")


@needs_kernel
@pytest.mark.parametrize(("group", "held"), [({}, 2048), ({"group_size": 64}, 2048), ({"group_size": 16}, 2 * 64 * 64)])
def test_the_cpu_widens_awq_weights_only_in_groups_that_its_kernel_lacks(size, tmp_path, group, held):
    (tmp_path / "config.json").write_text(
        json.dumps(QWEN | {"quantization_config": {"quant_method": "awq", "bits": 4} | group})
    )
    packed = {"dtype": "I32", "shape": [64, 8], "data_offsets": [0, 2048]}
    write_header(tmp_path / "model.safetensors", **{"q_proj.qweight": packed})
    assert size("--model", ".")["weight_bytes"] == held


def test_the_setting_for_all_models_and_the_fallback_name_themselves(size, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"max_position_embeddings": 100000}')
    facts = size("--model", "config.json")
    assert (facts["context"], facts["source"], facts["kv_bytes_per_token"]) == (32_768, "auto-fallback", None)
    monkeypatch.setenv("MASKLOOP_CONTEXT", "5000")
    assert size("--model", ".")["source"] == "config"


def test_the_table_shows_the_parts_and_the_reason(run, qwen):
    status, out, _ = run("--model", qwen, "--dtype", "bf16", "--memory", "20GiB", command=("size",))
    assert status == 0
    assert "52,224 tokens (auto): it is the most that fits in memory" in out
    assert f"[{'#' * 41}{'=' * 9}{'.' * 10}]\n # weights 14.2 GiB   = cache 2.8 GiB   . headroom 3.0 GiB" in out


async def test_it_agrees_with_the_runtime_and_imports_nothing_slow(folder, runtime):
    script = "import sys, maskloop.cli as cli; cli.main(sys.argv[1:]); "
    script += "assert not {'mlx_lm', 'httpx', 'pydantic'} & {*sys.modules}"
    command = [sys.executable, "-c", script, "size", "--model", folder, "--json"]
    facts = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)  # noqa: ASYNC221
    assert facts["context"] == runtime.stats().context
    assert facts["kv_bytes_per_token"] == runtime._host._batch.budget.cost.cache.bytes_per_token


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ("{", [], "can't be read as JSON"),
        ("[]", [], "must be a JSON object"),
        ("[" * 100_000, [], "can't be read as JSON"),
        ('{"n_layer": "12"}', [], '"n_layer"'),
        (json.dumps(QWEN), ["--context", "200000"], "window is 131,072"),
        (json.dumps(QWEN), ["--context", "-1"], "--context must be"),
        (json.dumps(QWEN), ["--memory", "80"], "such as '8GiB'"),
        (json.dumps(QWEN), ["--dtype", "int3"], "dtype must be one of"),
        (json.dumps(QWEN), ["--context", "9" * 400], "--context must be"),
        (json.dumps(QWEN), ["--model", "~no such user/x"], "can't be looked for"),
        (json.dumps(QWEN), ["--model", "x" * 300], "can't be looked for"),
        (json.dumps(QWEN), ["--model", "qwen3:8b"], "add --ollama"),
        (json.dumps(QWEN), ["--offload"], "need --ollama"),
        (json.dumps(QWEN), ["--quantize", "4", "--ollama", "127.0.0.1:1"], "--quantize can't go with --ollama"),
        (json.dumps(QWEN), ["--backend", "cuda"], "invalid choice: 'cuda'"),
        (json.dumps(QWEN), ["--backend", "mlx", "--ollama", "127.0.0.1:1"], "can't go with --ollama"),
        (json.dumps(QWEN), ["--ollama", "file:///x"], "address must be like"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_gets_one_message(run, tmp_path, config, arguments, message):
    (tmp_path / "config.json").write_text(config)
    status, out, err = run("--model", ".", *arguments, command=("size",))
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.fixture
def ollama():
    """Set its `show` and `ps`. Like Ollama, it blanks arrays unless it is asked to be verbose."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/api/ps":
                self.send_response(302)
                self.send_header("Location", "/moved/api/ps")
                return self.end_headers()
            assert self.path.endswith("/api/ps")
            server.paths.append(self.path)
            return self.answer(200, {"models": server.ps})

        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if (self.path, asked["model"]) == ("/api/show", "missing"):
                return self.answer(404, {"error": "model 'missing' not found"})
            reply = server.show
            if isinstance(reply, dict) and not asked.get("verbose"):
                info = {key: None if isinstance(value, list) else value for key, value in reply["model_info"].items()}
                reply = reply | {"model_info": info}
            return self.answer(200, reply)

        def answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.show, server.ps, server.url = shown(INFO), [], f"http://127.0.0.1:{server.server_port}"
        server.paths = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def shown(info, architecture="qwen2", **more):
    """With 5.6 GB of weights."""
    info = {f"{architecture}.{key}": value for key, value in ({"context_length": 131_072} | info).items()}
    tensors = [{"name": "a", "type": "Q8_0", "shape": [32, 100_000_000]}, {"type": "F32", "shape": [550_000_000]}]
    return {"model_info": info | {"general.architecture": architecture}, "tensors": tensors} | more


def loaded(context, spill):
    total = 5_600_000_000 + context * 57_344
    return [
        {"name": "m:latest", "model": "m:latest", "size": total, "size_vram": total - spill, "context_length": context}
    ]


def test_ollama_is_given_a_context_and_an_answers_length(size, ollama):
    for url in (ollama.url, f"{ollama.url}/v1/", ollama.url.removeprefix("http://")):
        facts = size("--ollama", url, "--model", "m", "--memory", "8GiB", "--prompt-tokens", "1000")
        assert (facts["kv_bytes_per_token"], facts["num_ctx"], facts["num_predict"]) == (57_344, 28_672, 27_416)
    assert size("--ollama", ollama.url, "--model", "m", "--memory", "8GiB", "--dtype", "q8_0")["num_ctx"] == 55_296


def test_a_safetensors_models_head_size_is_read_from_its_tensors(size, ollama):
    tensors = [{"name": "model.layers.0.self_attn.k_proj.weight", "type": "int4", "shape": [1024, 3584]}]
    ollama.show = shown(INFO, tensors=tensors, details={"format": "safetensors"})
    facts = size("--ollama", ollama.url, "--model", "m", "--memory", "1GiB", "--prompt-tokens", "9000")
    assert (facts["kv_bytes_per_token"], facts["weight_bytes"]) == (2 * 57_344, 1024 * 3584 * 9 // 16)
    assert "Ollama would cut it" in facts["warnings"][0]


def test_weights_are_estimated_where_ollama_lists_no_tensors(size, ollama):
    ollama.show = shown(INFO, tensors=None, details={"quantization_level": "Q4_K_M"})
    ollama.show["model_info"]["general.parameter_count"] = 7_615_616_512
    facts = size("--ollama", ollama.url, "--model", "m")
    assert (facts["weight_bytes"], facts["weights_estimated"]) == (pytest.approx(4.7e9, rel=0.02), True)


@pytest.mark.parametrize(
    ("ps", "arguments", "expected", "warning"),
    [
        (loaded(28_672, 0), [], 28_672, None),
        (loaded(28_672, 5000 * 57_344), [], 23_552, None),
        (loaded(28_672, 5000 * 57_344), ["--offload"], 28_672, None),
        (loaded(28_672, 5000 * 57_344), ["--context", "25000"], 25_000, "23,552 would fit"),
        (loaded(8192, 2 * GIB), [], 8192, "the weights are the cause"),
    ],
)
def test_a_spill_that_ollama_reports_cuts_the_context(size, ollama, ps, arguments, expected, warning):
    ollama.ps = [{"name": "other:latest", "size": 9, "size_vram": 1}, *ps]
    facts = size("--ollama", ollama.url, "--model", "M", "--memory", "8GiB", *arguments)
    assert (facts["num_ctx"], facts["fits"]) == (expected, warning is None)
    assert [warning in text for text in facts["warnings"]] == [True] * bool(warning)


def test_offloading_sizes_for_system_memory(size, ollama, monkeypatch):
    monkeypatch.setattr(device, "other_programs_memory", lambda: device.Memory(8 * GIB, "CUDA"))
    monkeypatch.setattr(device, "system_memory", lambda: device.Memory(64 * GIB, "system"))
    contexts = [size("--ollama", ollama.url, "--model", "m", *flag)["num_ctx"] for flag in ([], ["--offload"])]
    assert contexts == [28_672, 131_072]
    monkeypatch.setattr(device, "other_programs_memory", lambda: None)
    assert size("--ollama", ollama.url, "--model", "m")["source"] == "auto-fallback"


@pytest.mark.parametrize(("name", "more"), [("m", {"remote_host": "https://ollama.example"}), ("m:120b-cloud", {})])
def test_a_cloud_model_gets_its_window_whatever_the_setting(size, ollama, monkeypatch, name, more):
    monkeypatch.setenv("MASKLOOP_CONTEXT", "5000")
    for window, expected in [(131_072, (131_072, "cloud")), (None, (None, None))]:
        ollama.show = shown({"context_length": window}, **more)
        facts = size("--ollama", ollama.url, "--model", name)
        assert (facts["num_ctx"], facts["source"]) == expected
    assert facts["num_predict"] is None


@pytest.mark.parametrize(
    ("architecture", "info", "expected"),
    [
        ("qwen3", {"attention.key_length": 64, "attention.value_length": 32}, (21_504, 21_504, 0)),
        (
            "deepseek2",
            {"attention.key_length_mla": 192, "attention.kv_lora_rank": 512, "rope.dimension_count": 64},
            (32_256, 32_256, 0),
        ),
        ("gemma3", {"attention.sliding_window": 1024}, (57_344, 8192, 0)),
        (
            "olmo3",
            {"attention.sliding_window": 9, "attention.sliding_window_pattern": [True, False]},
            (57_344, 28_672, 0),
        ),
        ("lfm2", {"attention.head_count_kv": [0, 4] * 14, "shortconv.l_cache": 3}, (28_672, 28_672, 14 * 8 * 3584)),
        ("qwen35", {"full_attention_interval": 4, "ssm.inner_size": 10, "ssm.state_size": 5}, (14_336, 14_336, 4200)),
    ],
)
def test_each_kind_of_layer_is_read_from_ollamas_metadata(size, ollama, architecture, info, expected):
    ollama.show = shown(INFO | info, architecture)
    facts = size("--ollama", ollama.url, "--model", "m")
    assert (facts["kv_bytes_per_token"], facts["kv_bytes_per_token_past_windows"], facts["state_bytes"]) == expected


@pytest.mark.parametrize(
    ("name", "reply", "status", "message"),
    [
        ("missing", None, 2, "model 'missing' not found"),
        ("m", b"<html>", 1, "is that Ollama's address?"),
        ("m", b"{}", 1, "does not answer as Ollama does"),
        ("m", [], 1, "does not answer as Ollama does"),
        ("m", shown(INFO, tensors=[{}]), 1, "does not answer as Ollama does"),
    ],
)
def test_a_bad_reply_gets_one_message(run, ollama, name, reply, status, message):
    ollama.show = reply
    outcome = run("--ollama", ollama.url, "--model", name, command=("size",))
    assert outcome[:2] == (status, "")
    assert message in outcome[2]


def test_a_proxy_serves_other_hosts_but_never_this_one(size, ollama, monkeypatch):
    """The server stands in for the proxy too, which is asked for a whole URL."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("http_proxy", ollama.url.removeprefix("http://"))
    monkeypatch.setenv("all_proxy", ollama.url.replace("http", "socks5"))
    elsewhere = ollama.url.replace("127.0.0.1", "ollama.localhost")
    for url in (ollama.url, elsewhere):
        assert size("--ollama", url, "--model", "m", "--memory", "8GiB")["num_ctx"] == 28_672
    assert ollama.paths == ["/moved/api/ps", f"{elsewhere}/api/ps"]


def test_a_reply_past_the_limit_is_refused(run, ollama, monkeypatch):
    monkeypatch.setattr(limits, "CONFIG_BYTES", 100)
    status, _, err = run("--ollama", ollama.url, "--model", "m", command=("size",))
    assert (status, "answered with over 100 bytes" in err) == (1, True)


def test_a_server_that_never_answers_is_given_up(run, monkeypatch):
    monkeypatch.setattr(limits, "PROBE_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        status, _, err = run("--ollama", f"127.0.0.1:{silent.getsockname()[1]}", "--model", "m", command=("size",))
    assert (status, "can't be reached" in err, "timed out" in err) == (1, True, True)
