"""/tokenize and /detokenize. The oracles are the tokenizers library, and the usage of real answers."""

import httpx
import pytest
from tokenizers import Tokenizer, processors

from maskloop import limits
from tests.server.test_openai_api import AS_FLAG, FLAG, FUNCTIONS, TOOLS, user
from tests.support import daemons, tiny

TEXT = "é ab<end>"
LONG = "w" * 200


@pytest.fixture(scope="module")
def with_bos(tmp_path_factory):
    """A daemon whose SentencePiece tokenizer starts each text with a special token, and that tokenizer."""
    folder = tiny.save(tmp_path_factory.mktemp("bos"), sentencepiece=True, added=[LONG])
    oracle = Tokenizer.from_file(str(folder / "tokenizer.json"))
    oracle.post_processor = processors.TemplateProcessing("<turn> $A", special_tokens=[("<turn>", tiny.TURN)])
    oracle.save(str(folder / "tokenizer.json"))
    with daemons.running(folder) as daemon:
        yield daemon, oracle


def post(daemon, route, status=200, **body):
    reply = httpx.post(daemon.url + route, json=body, timeout=120, verify=False)  # Loading certificates is slow.
    assert reply.status_code == status, reply.text
    return reply.json()


@pytest.mark.parametrize(
    ("body", "adds"),
    [
        ({"prompt": TEXT}, True),
        ({"prompt": TEXT, "add_special_tokens": False}, False),
        ({"content": TEXT}, False),
        ({"content": TEXT, "add_special": True}, True),
    ],
    ids=str,
)
def test_each_servers_field_adds_special_tokens_as_that_server_does(with_bos, body, adds):
    daemon, oracle = with_bos
    expected = oracle.encode(TEXT, add_special_tokens=adds)
    reply = post(daemon, "/tokenize", return_token_strs=True, **body)
    assert (expected.ids[0] == tiny.TURN) == adds
    assert reply == {
        "tokens": expected.ids,
        "token_strs": expected.tokens,
        "count": len(expected),
        "max_model_len": 512,
    }


def test_a_special_tokens_name_can_be_read_as_text(daemon):
    assert post(daemon, "/tokenize", content="<end>", parse_special=False)["tokens"] == list(b"<end>")


def test_a_piece_is_text_unless_it_is_part_of_a_character(daemon):
    pieces = {0xC3: [0xC3], 0xA9: [0xA9], ord(" "): " ", tiny.END: "<end>"}
    expected = [{"id": token, "piece": piece} for token, piece in pieces.items()]
    assert post(daemon, "/tokenize", content="é <end>", with_pieces=True)["tokens"] == expected


def test_nothing_has_no_tokens_and_no_text(daemon):
    assert post(daemon, "/tokenize", content="")["tokens"] == []
    assert post(daemon, "/detokenize", tokens=[]) == {"prompt": "", "content": ""}


def test_a_text_comes_back_from_its_tokens_even_if_it_is_longer_than_the_context(daemon):
    text = f" {TEXT}<think>\n" * 5000
    assert post(daemon, "/detokenize", tokens=post(daemon, "/tokenize", prompt=text)["tokens"])["prompt"] == text


@pytest.mark.parametrize("tokens", [[tiny.token(" yes")] * 2, [tiny.TURN, tiny.token(" yes"), tiny.EXTRA], [0xC3]])
def test_tokens_are_decoded_as_their_tokenizer_decodes_them(with_bos, tokens):
    daemon, oracle = with_bos
    assert post(daemon, "/detokenize", tokens=tokens)["content"] == oracle.decode(tokens, skip_special_tokens=False)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {
            "chat_template_kwargs": {"enable_thinking": False},
            "add_generation_prompt": True,
            "add_special_tokens": False,
        },
        {"tools": TOOLS, "response_format": AS_FLAG},
        {"tools": TOOLS, "tool_choice": "none"},
        {"functions": FUNCTIONS},
        {"json_schema": FLAG, "describe": True},
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_chat_body_gets_the_count_that_it_is_charged(daemon, fields):
    body = {"messages": user(TEXT), "max_tokens": 1, **fields}
    charged = post(daemon, "/v1/chat/completions", **body)["usage"]["prompt_tokens"]
    counted = post(daemon, "/tokenize", **body)
    assert counted["count"] == len(counted["tokens"]) == charged


@pytest.mark.parametrize("fields", [{}, {"guided_choice": ["a", "b"], "describe": True}], ids=str)
def test_a_prompt_gets_the_count_that_its_completion_is_charged(with_bos, fields):
    daemon, body = with_bos[0], {"prompt": TEXT, "max_tokens": 1, **fields}
    assert (
        post(daemon, "/tokenize", **body)["count"] == post(daemon, "/v1/completions", **body)["usage"]["prompt_tokens"]
    )


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/tokenize", {}, "exactly one of"),
        ("/tokenize", {"prompt": "a", "messages": user("a")}, "exactly one of"),
        ("/tokenize", {"prompt": [1]}, '"prompt" is not valid'),
        ("/tokenize", {"prompt": "a", "tools": TOOLS}, 'need "messages"'),
        ("/tokenize", {"prompt": "a", "parse_special": False}, "parse_special"),
        ("/tokenize", {"content": "a", "describe": True}, "describe"),
        ("/tokenize", {"messages": user("a"), "add_special_tokens": True}, "add_special_tokens"),
        ("/tokenize", {"messages": user("a"), "chat_template": "{{ 1 }}"}, "chat_template"),
        ("/detokenize", {}, '"tokens" is required'),
        *(("/detokenize", {"tokens": [1, bad]}, '"tokens.1"') for bad in (-1, tiny.WIDTH - 1, 2**31, 2**70, 1.5, True)),
    ],
    ids=str,
)
def test_a_bad_body_is_a_400_that_names_its_fault(daemon, route, body, words):
    assert words in post(daemon, route, 400, **body)["error"]["message"]


def test_only_the_served_model_can_be_named(daemon):
    post(daemon, "/tokenize", 404, model="other", prompt="a")
    post(daemon, "/detokenize", 404, model="other", tokens=[1])


def test_a_few_long_tokens_cannot_ask_for_any_amount_of_text(with_bos):
    tokens = [tiny.EXTRA] * (limits.DETOKENIZED_BYTES // len(LONG) + 1)
    assert "send fewer" in post(with_bos[0], "/detokenize", 400, tokens=tokens)["error"]["message"]


def test_a_response_is_counted_on_its_own_route(daemon):
    body = {"input": TEXT, "instructions": "Be brief.", "max_output_tokens": 1}
    charged = post(daemon, "/v1/responses", **body)["usage"]["input_tokens"]
    assert post(daemon, "/v1/responses/input_tokens", **body)["input_tokens"] == charged
