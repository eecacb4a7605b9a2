"""Each API's own spelling of an image, through its own client. The oracle is the embedded runtime."""

import json
import socket

import anthropic
import httpx
import ollama
import openai
import pytest

import maskloop
from maskloop import limits
from tests.support import daemons, seeing
from tests.support.drawings import encoded, noise, saved, url

ONE, OTHER = noise(1), noise(2)
LETTERS = "[a-z]{12}"
SCHEMA = {"type": "string", "pattern": f"^{LETTERS}$"}
ASK = "What?"


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    return seeing.save(tmp_path_factory.mktemp("seer"), "qwen2_5_vl")


@pytest.fixture(scope="module")
def served(seer, folder):
    with daemons.running(seer, "--alias", "seer", "--model", str(folder), "--alias", "blind") as daemon:
        yield daemon.url


@pytest.fixture(scope="module")
def llm(seer):
    with maskloop.load(seer) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def expected(llm):
    one, other = (llm.generate(ASK, images=[image], output=SCHEMA).text for image in (ONE, OTHER))
    assert one != other
    return one


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def block(image):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(image)}}


def test_openai_chat_and_responses(served, expected):
    form = {"name": "it", "schema": SCHEMA}
    with openai.OpenAI(base_url=f"{served}/v1", api_key="none") as client:
        messages = user(
            {"type": "image_url", "image_url": {"url": url(ONE), "detail": "high"}}, {"type": "text", "text": ASK}
        )
        shape = {"type": "json_schema", "json_schema": form}
        reply = client.chat.completions.create(
            model="seer", messages=messages, response_format=shape, temperature=0, n=2
        )
        assert [choice.message.content for choice in reply.choices] == [expected] * 2

        given = user(
            {"type": "input_image", "image_url": url(ONE), "detail": "auto"}, {"type": "input_text", "text": ASK}
        )
        common = {"model": "seer", "text": {"format": {"type": "json_schema", **form}}, "temperature": 0}
        first = client.responses.create(input=given, **common)
        assert first.output_text == expected
        second = client.responses.create(input="And?", previous_response_id=first.id, **common)
        assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 2


def test_anthropic_messages_and_tool_results(served, expected, llm):
    with anthropic.Anthropic(base_url=served, api_key="none") as client:
        messages = user(block(ONE), {"type": "text", "text": ASK})
        more = {
            "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
            "extra_body": {"temperature": 0},
        }
        assert (
            client.messages.create(model="seer", max_tokens=30, messages=messages, **more).content[0].text == expected
        )
        count = client.messages.count_tokens(model="seer", messages=messages).input_tokens
        assert count == llm.count_tokens(ASK, images=[ONE])

        def after(*content):
            call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
            result = user(
                {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "a"}, *content]}
            )
            return client.messages.count_tokens(model="seer", messages=[*messages, call, *result]).input_tokens

        assert after(block(OTHER)) - after() == count - llm.count_tokens(ASK)


def test_ollama_chat_generate_and_capabilities(served, expected):
    client, common = ollama.Client(served), {"model": "seer", "format": SCHEMA, "options": {"temperature": 0}}
    messages = [{"role": "user", "content": ASK, "images": [saved(ONE)]}]
    assert client.chat(messages=messages, **common).message.content == expected
    assert client.generate(prompt=ASK, images=[saved(ONE)], **common).response == expected
    assert ["vision" in client.show(name).capabilities for name in ("seer", "blind")] == [True, False]
    with pytest.raises(ollama.ResponseError, match="can't see images"):
        client.chat("blind", messages)


def test_connect_reads_files_on_its_own_side(served, expected, llm, tmp_path):
    ONE.save(file := tmp_path / "one.png")
    with maskloop.connect(served, "seer") as remote:
        for image in (file, ONE, saved(ONE)):
            assert remote.generate(ASK, images=[image], output=SCHEMA).text == expected
        mixed = seeing.message(["a", ONE, "b", file])
        assert remote.generate(mixed, output=SCHEMA).text == llm.generate(mixed, output=SCHEMA).text


def test_a_table_of_images_is_sent_to_a_server(served, expected, run, tmp_path):
    ONE.save(tmp_path / "one.png")
    (tmp_path / "in.csv").write_text("images\none.png\n")
    (tmp_path / "s.json").write_text(json.dumps(SCHEMA))
    flags = "--template", ASK, "--schema", "s.json", "in.csv", "out.jsonl"
    assert run(*flags, command=("batch", "--url", served, "--model", "seer"))[0] == 0
    assert json.loads((tmp_path / "out.jsonl").read_text())["text"] == expected


def bodies(source):
    def call(**members):
        return {
            "messages": user({"type": "text", "text": "-"}),
            "maskloop": json.dumps({"method": "generate", **members}),
        }

    return [
        ("/v1/chat/completions", {"messages": user({"type": "image_url", "image_url": {"url": source}})}),
        ("/v1/chat/completions", {"messages": user({"type": "image", "image": source})}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "?", "images": [source]}]}),
        ("/v1/chat/completions", call(prompt="?", options={"images": [source]})),
        ("/v1/chat/completions", call(prompt=user({"type": "image", "path": source}))),
        ("/v1/chat/completions", call(prompt=[{"role": "user", "content": "?", "images": source}])),
        ("/tokenize", {"messages": user({"type": "image_url", "image_url": source})}),
        ("/v1/responses", {"input": user({"type": "input_image", "image_url": source})}),
        ("/v1/responses", {"input": user({"type": "input_image", "file_id": source})}),
        (
            "/v1/messages",
            {"max_tokens": 1, "messages": user({"type": "image", "source": {"type": "url", "url": source}})},
        ),
        (
            "/v1/messages",
            {"max_tokens": 1, "messages": user({"type": "image", "source": {"type": "base64", "data": source}})},
        ),
        ("/api/chat", {"messages": [{"role": "user", "content": "?", "images": [source]}]}),
        ("/api/generate", {"prompt": "?", "images": [source]}),
    ]


def test_the_daemon_opens_no_path_and_fetches_no_url(served, tmp_path):
    ONE.save(file := tmp_path / "one.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for source in (str(file), file.as_uri(), f"http://127.0.0.1:{listener.getsockname()[1]}/one.png"):
            for route, body in bodies(source):
                reply = httpx.post(served + route, json=body | {"model": "seer"})
                assert reply.status_code == 400, (route, body, reply.text)
                assert any(word in reply.text for word in ("inline", "base64", "supported")), reply.text
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_photo_fits_in_a_body_by_default(served):
    body = {"model": "seer", "prompt": "?", "images": [encoded(noise(1, (1500, 1000)))], "stream": False}
    assert len(json.dumps(body)) > limits.BODY_BYTES
    for _ in range(2):
        assert httpx.post(f"{served}/api/generate", json=body | {"options": {"num_predict": 1}}, timeout=60).is_success


def test_a_later_turn_may_refer_to_a_photo(served):
    given = user({"type": "input_image", "image_url": url(noise(1, (1500, 1000)))})
    with openai.OpenAI(base_url=f"{served}/v1", api_key="none") as client:
        first = client.responses.create(model="seer", input=given, max_output_tokens=16)
        second = client.responses.create(model="seer", input="?", previous_response_id=first.id, max_output_tokens=16)
    assert second.usage.input_tokens > first.usage.input_tokens
