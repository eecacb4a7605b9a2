"""Models from a stand-in Hub on loopback and from its cache, and what is said when one can't be had or loaded."""

import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import mlx.core as mx
import pytest
from huggingface_hub import constants, hf_hub_download

import maskloop
from maskloop import ModelError, Regex, limits
from maskloop.engine.model import files
from tests.support import tiny

NAME, COMMIT = "someone/tiny", "c0ffee" * 6 + "abcd"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]

pytestmark = pytest.mark.usefixtures("shared_workers")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.asked.append(path)
        if hub.silent:
            hub.ended.wait()
            return
        content = {file.name: file.read_bytes() for file in hub.folder.iterdir()}
        digests = {name: hashlib.sha1(data).hexdigest() for name, data in content.items()}
        status, headers, name = 200, {}, path.rpartition("/")[2]
        if hub.refusal and hub.refused in path:
            status, headers, body = hub.refusal
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(content[n]), "oid": digests[n]} for n in content]
            body = json.dumps(tree).encode()
        elif "/resolve/" in path:
            body, headers = content[name], {"X-Repo-Commit": COMMIT, "ETag": digests[name]}
        else:
            body = json.dumps({"id": NAME, "sha": COMMIT}).encode()
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def model(folder, tmp_path):
    """A copy to damage, with its weights in two files."""
    copy = shutil.copytree(folder, tmp_path / "model")
    weights = list(mx.load(str(folder / "model.safetensors")).items())
    (copy / "model.safetensors").unlink()
    for index, name in enumerate(SHARDS):
        mx.save_safetensors(str(copy / name), dict(weights[index::2]))
    (copy / "trainer_state.json").write_text("{}")
    return copy


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(folder=model, asked=[], silent=False, refusal=None, refused="", ended=threading.Event())
        server.cache = tmp_path / "cache" / "models--someone--tiny"
        server.snapshot = server.cache / "snapshots" / COMMIT
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        for setting in ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_TELEMETRY"):
            monkeypatch.setattr(constants, setting, True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.ended.set()
        server.shutdown()


def cache_by_file(hub, leaving=()):
    """As transformers does it."""
    for file in hub.folder.iterdir():
        if file.name not in leaving:
            hf_hub_download(NAME, file.name)


def fall_silent(hub, monkeypatch):
    hub.silent, hub.asked = True, []
    monkeypatch.setattr(limits, "HUB_SECONDS", 0.05)


def refusal(model=NAME, **options):
    with pytest.raises(ModelError) as caught:
        maskloop.load(model, **options)
    message = str(caught.value)
    assert "\n" not in message
    assert "Request ID" not in message
    assert len(message) < 2 * limits.REASON_CHARACTERS
    return message


@pytest.mark.parametrize("by_file", [False, True])
def test_a_cached_model_is_loaded_checked_and_sized_without_a_word_to_the_hub(hub, run, monkeypatch, by_file):
    cache_by_file(hub) if by_file else files.locate(NAME)
    (hub.snapshot / "trainer_state.json").unlink()
    fall_silent(hub, monkeypatch)
    with maskloop.load(NAME) as llm:
        assert llm.generate("go", output=Regex("ok")).value == "ok"
    assert [files.find(NAME, revision).folder for revision in ("main", COMMIT)] == [hub.snapshot] * 2
    assert files.locate(NAME, weights=False) == hub.snapshot
    assert run("--model", NAME, command=["size"])[0] == 0
    assert hub.asked == []


def test_each_use_downloads_only_what_it_lacks(hub):
    def downloads(use):
        hub.asked.clear()
        use()
        return {path.rpartition("/")[2] for path in hub.asked if "/resolve/" in path}

    assert downloads(lambda: files.locate_config(NAME)) == {"config.json"}
    small = {file.name for file in hub.folder.iterdir()} - {"config.json", *SHARDS}
    assert downloads(lambda: files.locate(NAME, weights=False)) == small
    assert downloads(lambda: files.locate(NAME)) == set(SHARDS)


@pytest.mark.parametrize(
    ("by_file", "lacking", "named"),
    [
        (False, SHARDS[1], SHARDS[1]),
        (False, "chat_template.jinja", "chat_template.jinja"),
        (True, SHARDS[1], "1 of its 2 weight files"),
        (True, "tokenizer.json", "tokenizer.json"),
    ],
)
def test_a_partly_cached_model_is_completed_or_else_refused(hub, monkeypatch, by_file, lacking, named):
    if by_file:
        cache_by_file(hub, leaving=[lacking])
    else:
        (files.locate(NAME) / lacking).unlink()
    with monkeypatch.context() as patch:
        fall_silent(hub, patch)
        message = refusal()
    assert f"is cached without {named}, and can't be downloaded" in message
    assert "did not answer in time" in message
    hub.silent = False
    assert (files.locate(NAME) / lacking).is_file()


@pytest.mark.parametrize(
    ("refused", "answer", "said"),
    [
        ("", (503, {}, b"<html>\n" + b"Sorry. " * 900), "answered 503 Service Unavailable"),
        ("", (429, {"X-Error-Message": "Slow: too many"}, b""), "429 Too Many Requests ('Slow: too many')"),
        ("", (200, {}, b"<html>Sign in to the Wi-Fi"), "was not the Hub's"),
        ("", (404, {"X-Error-Code": "RepoNotFound"}, b""), "has no such model"),
        ("", (404, {"X-Error-Code": "RevisionNotFound"}, b""), "has no revision 'main'"),
        ("/resolve/", (403, {"X-Error-Code": "GatedRepo"}, b""), "is gated"),
        (SHARDS[1], (403, {}, b""), "answered 403 Forbidden"),
    ],
)
def test_a_download_that_the_hub_refuses_is_one_message_with_the_cause(hub, refused, answer, said):
    hub.refused, hub.refusal = refused, answer
    assert said in refusal()


def test_a_download_that_cannot_begin_is_one_message_with_the_cause(hub, run, tmp_path, monkeypatch):
    (tmp_path / "cache").write_text("")
    assert "Not a directory" in refusal()
    (tmp_path / "cache").unlink()
    fall_silent(hub, monkeypatch)
    status, _, errors = run("--model", NAME, command=["size"])
    assert (status, errors.count("\n"), "did not answer in time" in errors) == (2, 1, True)
    with socket.create_server(("127.0.0.1", 0)) as closed:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert "can't be reached (Connection refused)" in refusal()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in refusal()


@pytest.mark.parametrize(
    ("file", "content", "said"),
    [
        ("config.json", tiny.config("llama", num_hidden_layers=40), "model.layers.10.input_layernorm.weight"),
        ("config.json", tiny.config("llama", num_hidden_layers=1), "model.layers.1.mlp.down_proj.weight"),
        ("config.json", {"hidden_size": 8}, "the entry 'model_type' is missing"),
        ("config.json", tiny.config("llama", model_file="own.py"), "code from its own repository"),
        ("tokenizer_config.json", "{", "tokenizer_config.json is not valid JSON"),
        (SHARDS[0], "version https://git-lfs.github.com/spec/v1\n", "run `git lfs pull`"),
        (SHARDS[0], None, "lacks 1 of its 2 weight files"),
    ],
)
def test_a_model_that_fails_to_load_is_one_message_with_the_cause(model, file, content, said):
    (model / file).unlink()
    if content:
        (model / file).write_text(content if isinstance(content, str) else json.dumps(content))
    assert said in refusal(model)


def test_a_tokenizer_with_code_of_its_own_is_refused_without_a_question(model, monkeypatch):
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    (model / "tokenizer_config.json").write_text(json.dumps(own))
    (model / "config.json").write_text('{"model_type": "own"}')
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it asked"))
    with pytest.raises(ModelError, match="code from its own repository"):
        maskloop.check(Regex("ok"), model)


def test_an_adapters_fault_names_the_adapter_and_needs_no_download(hub, model, tmp_path):
    assert "adapter 'someone/lora' is not a folder" in refusal(adapter="someone/lora")
    lora = {"num_layers": 1, "lora_parameters": {"rank": 2, "scale": 1.0, "dropout": 0.0}}
    (tmp_path / "adapter_config.json").write_text(json.dumps(lora))
    assert "has no adapters.safetensors" in refusal(adapter=tmp_path)
    assert hub.asked == []
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), {"stray.lora_a": mx.zeros(1)})
    message = refusal(model, adapter=tmp_path)
    assert message.startswith("adapter ")
    assert "stray.lora_a: not an adapter parameter" in message
