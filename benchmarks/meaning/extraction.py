"""Counts the fields that each contender extracts rightly. All are greedy, and run the same weights.

A field is a leaf of a row's `expected`, and is right if the answer has an equal value at the same JSON pointer.
An answer that is cut off or refused has no fields.
"""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection
from urllib.parse import urlsplit

from comparison.llama import GREEDY

import maskloop

CLIENTS = 4
LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)
PEERS = ["xgrammar", "llama-server"]


@dataclass(frozen=True)
class Answer:
    text: str
    confidence: dict = field(default_factory=dict)
    overruled: dict = field(default_factory=dict)

    @property
    def value(self):
        with suppress(ValueError):
            return json.loads(self.text)
        return {}

    @property
    def fields(self):
        return dict(leaves(self.value))


def leaves(value, pointer=""):
    """Each scalar, with its JSON pointer."""
    if not isinstance(value, dict | list):
        yield pointer, value
        return
    for key, member in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(member, f"{pointer}/{str(key).replace('~', '~0').replace('/', '~1')}")


def extra_items(given, expected):
    """For each array that both have, the difference in length."""
    if isinstance(given, list) and isinstance(expected, list):
        yield len(given) - len(expected)
        for pair in zip(given, expected, strict=False):
            yield from extra_items(*pair)
    elif isinstance(given, dict) and isinstance(expected, dict):
        for key in given.keys() & expected.keys():
            yield from extra_items(given[key], expected[key])


def right_fields(row, answer):
    """Their pointers. 1 and 1.0 are equal, but 1 and true are not."""
    given = answer.fields
    return {
        pointer
        for pointer, value in leaves(row["expected"])
        if given.get(pointer, ...) == value and isinstance(given[pointer], bool) == isinstance(value, bool)
    }


def all_required(schema):
    if not isinstance(schema, dict):
        return schema
    changed = {key: all_required(value) for key, value in schema.items()}
    return (
        changed | {"required": list(schema["properties"])}
        if schema.get("type") == "object" and "properties" in schema
        else changed
    )


def first_required(row, order):
    """Its schema with the keys in that order, and only the first fact's key required."""
    schema = row["schema"]
    if "properties" not in schema:
        return schema
    first = [key for key in row["expected"] if key in schema["properties"]][:1]
    return schema | {
        "properties": {key: schema["properties"][key] for key in order(schema["properties"])},
        "required": first,
    }


def in_text_order(row):
    facts = list(row["expected"])
    return first_required(
        row, lambda keys: sorted(keys, key=lambda key: facts.index(key) if key in facts else len(facts))
    )


SETTINGS = {
    "maskloop": {},
    "flexible": {"whitespace": "flexible"},
    "described": {"describe": True},
    "all-required": {"reshape": lambda row: all_required(row["schema"])},
    "sorted-optional": {"reshape": lambda row: first_required(row, sorted)},
    "ordered-optional": {"reshape": in_text_order},
}


async def ours(runtime, rows, limit, *, whitespace="fixed", reshape=lambda row: row["schema"], **options):
    room = asyncio.Semaphore(CLIENTS)

    async def answer(row):
        output = maskloop.JsonSchema(reshape(row), whitespace=whitespace)
        try:
            async with room:
                result = await runtime.generate(row["prompt"], output=output, max_tokens=limit, **options)
        except (maskloop.AnswerError, maskloop.ConstraintError):
            return Answer("")
        return Answer(result.text, result.confidence, result.overruled)

    return await asyncio.gather(*map(answer, rows))


def prompts(model, rows):
    """The tokens of each prompt under the model's chat template, and the tokenizer."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False), tokenizer


def raw_xgrammar(model, rows, limit):
    """Its own converter with its defaults, over transformers in float32. Rows leave the batch as they end."""
    import torch
    import xgrammar
    from transformers import AutoModelForCausalLM, DynamicCache

    tokens, tokenizer = prompts(model, rows)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    width = network.config.vocab_size
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=width))
    matchers = [xgrammar.GrammarMatcher(compiler.compile_json_schema(row["schema"])) for row in rows]
    batch = tokenizer.pad({"input_ids": tokens}, padding_side="left", return_tensors="pt")
    feed, seen, cache = batch["input_ids"], batch["attention_mask"], DynamicCache()
    live, written = list(range(len(rows))), [[] for _ in rows]
    while live:
        places = (seen.cumsum(1) - 1).clamp(min=0)[:, -feed.shape[1] :]
        with torch.no_grad():
            logits = network(feed, seen, places, past_key_values=cache, logits_to_keep=1).logits[:, -1]
        masks = xgrammar.allocate_token_bitmask(len(live), width)
        for place, index in enumerate(live):
            matchers[index].fill_next_token_bitmask(masks, place)
        xgrammar.apply_token_bitmask_inplace(logits, masks)
        chosen = logits.argmax(1)
        for index, token in zip(live, chosen.tolist(), strict=True):
            matchers[index].accept_token(token)
            written[index].append(token)
        kept = [at for at, i in enumerate(live) if not matchers[i].is_terminated() and len(written[i]) < limit]
        if 0 < len(kept) < len(live):
            cache.batch_select_indices(torch.tensor(kept))
        live, feed, seen = (
            [live[at] for at in kept],
            chosen[kept, None],
            torch.nn.functional.pad(seen[kept], (0, 1), value=1),
        )
    return [Answer(text) for text in tokenizer.batch_decode(written, skip_special_tokens=True)]


async def llama_server(url, model, rows, limit):
    """Its `json_schema` field, with its own layout."""

    def answer(row, prompt):
        body = {"prompt": prompt, "json_schema": row["schema"], "n_predict": limit, **GREEDY}
        connection = HTTPConnection(urlsplit(url).netloc, timeout=600)
        try:
            connection.request("POST", "/completion", json.dumps(body), {"Content-Type": "application/json"})
            reply = json.load(connection.getresponse())
        finally:
            connection.close()
        if "error" in reply:
            print(f"llama-server refused a row: {reply['error']['message']:.200}")
        return Answer(reply.get("content", ""))

    tokens, _ = prompts(model, rows)
    return await asyncio.gather(*(asyncio.to_thread(answer, *pair) for pair in zip(rows, tokens, strict=True)))


def report(name, rows, answers, *, wrong):
    right = total = whole = extra = 0
    lengths = []
    for row, answer in zip(rows, answers, strict=True):
        expected, found = dict(leaves(row["expected"])), right_fields(row, answer)
        invented = len(answer.fields.keys() - expected.keys())
        right, total, extra = right + len(found), total + len(expected), extra + invented
        lengths += extra_items(answer.value, row["expected"])
        whole += (is_whole := len(found) == len(expected) and not invented)
        if wrong and not is_whole:
            print(f"  {row.get('id')}: {answer.text!r:.300}, wrong at {sorted(expected.keys() - found)}")
    empty = sum(not answer.fields for answer in answers)
    arrays = f"{sum(n < 0 for n in lengths)} / {sum(n > 0 for n in lengths)} of {len(lengths)}"
    print(f"| {name} | {right / total:.1%} ({right} of {total}) | {extra} | {whole} | {arrays} | {empty} |", flush=True)


def report_doubts(rows, answers):
    """Of the fields that were written. One that was left out has no confidence."""
    weighed = []
    for row, answer in zip(rows, answers, strict=True):
        right = right_fields(row, answer)
        weighed += [(answer.confidence[pointer], pointer not in right) for pointer in answer.fields]
    wrong = sum(is_wrong for _, is_wrong in weighed)
    print(f"\n{wrong} of the {len(weighed)} fields written are wrong.\n")
    print("| Probability | Fields | Of those, wrong | Share of all the wrong ones |\n|---|---|---|---|")
    levels = {f"Under {level}": [pair for pair in weighed if pair[0].probability < level] for level in LEVELS}
    for name, pairs in {"`doubtful`": [pair for pair in weighed if pair[0].doubtful], **levels}.items():
        caught = sum(is_wrong for _, is_wrong in pairs)
        print(
            f"| {name} | {len(pairs)} | {caught} ({caught / max(len(pairs), 1):.0%}) | {caught / max(wrong, 1):.0%} |"
        )


async def run(runtime, rows, arguments):
    model, limit = arguments.model, arguments.max_tokens
    print("| | Fields right | Extra fields | Answers all right | Arrays too short / long | Answers with no field |")
    print("|---|---|---|---|---|---|")
    for name in arguments.contenders:
        if name in SETTINGS:
            answers = await ours(runtime, rows, limit, **SETTINGS[name])
        elif name == "xgrammar":
            answers = await asyncio.to_thread(raw_xgrammar, model, rows, limit)
        elif arguments.llama:
            answers = await llama_server(arguments.llama, model, rows, limit)
        else:
            continue
        report(name, rows, answers, wrong=arguments.wrong)
    if arguments.doubts:
        report_doubts(rows, await ours(runtime, rows, limit, confidence=True))
