"""Requests with images: how they are given, and that they keep every promise that text does."""

import asyncio
import importlib.util
import json
import shutil
import subprocess
import sys
from itertools import combinations

import jsonschema
import mlx.core as mx
import pytest

import maskloop
from maskloop import Choice, Runtime, limits, testing
from maskloop.engine.vision.encoder import Encoder
from maskloop.images import vision
from maskloop.images.pictures import Picture
from tests.support import seeing, tiny
from tests.support.drawings import noise, saved, url
from tests.support.seeing import answer, message, same

pytestmark = pytest.mark.usefixtures("shared_workers")

ONE, OTHER = noise(1), noise(2)
SHORT = {"max_tokens": 4, "logprobs": 0}


@pytest.fixture(scope="module", params=["idefics3", "qwen3_vl"])
def seer(tmp_path_factory, request):
    return seeing.save(tmp_path_factory.mktemp("seer"), request.param)


@pytest.fixture(scope="module")
async def runtime(seer):
    async with Runtime.open(seer) as opened:
        yield opened


@pytest.fixture
def advances(monkeypatch):
    """The key of the tile, for each time that a step works on a tower."""
    keys, real = [], Encoder.advance
    monkeypatch.setattr(Encoder, "advance", lambda self, job, most: keys.append(job.key) or real(self, job, most))
    return keys


async def test_every_spelling_of_an_image_gives_one_answer(runtime, tmp_path):
    ONE.save(file := tmp_path / "one.png")
    expected = answer(await runtime.generate("What?", images=[ONE], **SHORT))

    def user(part):
        return [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]

    for prompt, images in [
        *(("What?", given) for given in (file, [str(file)], saved(ONE), (url(ONE),))),
        ([{"role": "user", "content": "What?"}], [ONE]),
        ([{"role": "user", "content": "What?", "images": [file]}], None),
        (user({"type": "image"}), [ONE]),
        (user({"type": "image", "path": file}), []),
        (user({"type": "image_url", "image_url": {"url": url(ONE)}}), None),
        (user({"type": "input_image", "image_url": url(ONE), "detail": "auto"}), None),
    ]:
        assert same(answer(await runtime.generate(prompt, images=images, **SHORT)), expected)


async def test_a_raw_prompt_places_its_own_images(runtime):
    mark = runtime._intake.vision.processor.placeholder
    raw = await runtime.generate(f"<turn>user:See {mark}!<end><turn>>", images=[ONE], raw=True, **SHORT)
    assert same(answer(raw), answer(await runtime.generate(message(["See ", ONE, "!"]), **SHORT)))
    with pytest.raises(ValueError, match="once for each image"):
        await runtime.generate("none", images=[ONE], raw=True)


async def test_a_placeholder_in_a_callers_text_stays_text(runtime):
    typed = "<image><|image_pad|>"
    more = runtime.count_tokens(f"a{typed}", images=[ONE]) - runtime.count_tokens("a", images=[ONE])
    assert more == len(typed)
    assert (await runtime.generate(f"a{typed}", images=[ONE], **SHORT)).logprobs


async def test_images_stay_with_their_tool_results_when_those_are_put_in_order(runtime):
    calls = [{"id": name, "name": "look", "arguments": {}} for name in "ab"]
    asked = [{"role": "user", "content": "Look."}, {"role": "assistant", "content": "", "tool_calls": calls}]

    async def after(*results):
        turns = [
            {"role": "tool", "tool_call_id": id_, "content": [{"type": "image", "image": i}]} for id_, i in results
        ]
        return answer(await runtime.generate(asked + turns, **SHORT))

    in_order = await after(("a", ONE), ("b", OTHER))
    assert same(await after(("b", OTHER), ("a", ONE)), in_order)
    assert not same(await after(("a", OTHER), ("b", ONE)), in_order)


async def test_two_images_of_one_size_are_never_confused(runtime):
    """The salts keep the oracle's requests apart. The others share a prefix cache, and a table of a choice's scores."""
    nearly = ONE.copy()
    nearly.paste("white", (30, 15, 40, 24))
    options = {"output": Choice(["down", "left", "both"]), "confidence": True}
    images = [ONE, OTHER, nearly]
    apart = [await runtime.generate("Way?", images=[i], cache_salt=str(n), **options) for n, i in enumerate(images)]
    together = await asyncio.gather(*(runtime.generate("Way?", images=[image], **options) for image in images))
    later = [await runtime.generate("Way?", images=[image], **options) for image in images]
    assert all(a.probabilities != pytest.approx(b.probabilities, rel=1e-2) for a, b in combinations(apart, 2))
    for result, expected in zip(together + later, apart * 2, strict=True):
        assert result.probabilities == pytest.approx(expected.probabilities, rel=1e-3)


async def test_a_second_question_skips_the_tower_whatever_comes_before_the_image(runtime, advances):
    first = await runtime.generate("First?", images=[image := noise(10)], **SHORT)
    worked = len(advances)
    second = await runtime.generate("Second?", images=[saved(image)], **SHORT)
    moved = await runtime.generate("Second?", images=[image], system="Be brief.", **SHORT)
    assert len(advances) == worked > 0
    assert second.usage.cached_tokens == first.usage.prompt_tokens - len("First?") - 3
    salted = await runtime.generate("Second?", images=[image], system="Be brief.", cache_salt="other", **SHORT)
    assert len(advances) > worked
    assert same(answer(moved), answer(salted))


async def test_an_image_request_has_masks_drafts_closing_tools_and_quotes(runtime):
    name = {"type": "string", "x-quote": True}
    schema = {"type": "object", "properties": {"a_long_key": {"type": "string"}, "name": name}}
    schema["required"] = list(schema["properties"])
    result = await runtime.generate(
        "Ada", images=[ONE], output=schema, on_limit="close", max_tokens=50, confidence=True
    )
    jsonschema.validate(json.loads(result.text), schema)
    assert (result.value["name"], result.spans["/name"]) == ("Ada", (0, 3))
    assert "/a_long_key" in result.confidence

    fixed = await runtime.generate(
        "Ada", images=[ONE], output=maskloop.Regex("A long and fixed text, which takes few passes")
    )
    assert fixed.usage.forward_passes < fixed.usage.completion_tokens / 2

    def flag(on: bool):
        """Sets it."""

    called = await runtime.generate("Go", images=[ONE], tools=[flag], tool_choice={"name": "flag"})
    assert [type(call.arguments["on"]) for call in called.tool_calls] == [bool]


async def test_placeholders_are_not_penalised(runtime):
    token = runtime._intake.tokenizer.special_ids[runtime._intake.vision.processor.token]
    bias = {each: 0 if each in (token, 200) else -100 for each in range(seeing.WIDTH)}
    options = {"images": [ONE], "max_tokens": 1, "logprobs": 0, "logit_bias": bias}
    plain = answer(await runtime.generate("a", **options))
    for window in (None, 12):
        assert same(answer(await runtime.generate("a", repetition_penalty=9, penalty_window=window, **options)), plain)


async def test_a_stream_gets_a_token_beside_each_piece_and_a_cancel_ends_the_tower(seer, advances, monkeypatch):
    monkeypatch.setattr(limits, "TOWER_PATCHES_CPU", 4)
    endless = {"max_tokens": 3000, "logit_bias": {tiny.token("z"): 100}}
    async with Runtime.open(seer, drafts=False) as runtime:
        await runtime.generate("?", images=[noise(20, (64, 64))], max_tokens=1)
        needed, tokens = len(advances), 0
        advances.clear()
        async with runtime.stream("go", **endless) as stream:
            await anext(stream)
            asking = asyncio.create_task(runtime.generate("?", images=[noise(21, (64, 64))]))
            while len(advances) < 3:
                tokens += len((await anext(stream)).text)
            asking.cancel()
            await asyncio.wait([asking])
            for _ in range(2 * limits.UNREAD_CHUNKS):
                await anext(stream)
            ended = len(advances)
            for _ in range(2 * limits.UNREAD_CHUNKS):
                await anext(stream)
        assert needed > 1
        assert tokens >= 2
        assert len(advances) == ended
        assert not runtime._host._loader.loaded.engine._engine._sight.encoder._open


async def test_waiting_requests_are_not_decoded_and_all_keep_to_the_budget(seer, monkeypatch):
    images, held, real = [noise(30 + n, (200, 200)) for n in range(8)], [], Picture.pixels
    async with Runtime.open(seer) as ample:
        expected = [answer(await ample.generate("?", images=[image], **SHORT)) for image in images]
        weights, needed = (
            ample._host.state.weights,
            sum(ample._intake.prepare("?", None, {"images": images[:1]}).row.image_bytes),
        )
        tokens = ample._host.state.seats.own.cost.peak(512, 32)
    async with Runtime.open(seer, memory=int((weights + 2 * needed + tokens) / limits.MEMORY_SHARE)) as runtime:
        monkeypatch.setattr(Picture, "pixels", lambda self: held.append(runtime._host.admitted) or real(self))
        results = await asyncio.gather(*(runtime.generate("?", images=[image], **SHORT) for image in images))
        assert all(same(answer(result), each) for result, each in zip(results, expected, strict=True))
        assert len(held) == len(images)
        assert 0 < max(held) * needed <= runtime.stats().budget_bytes
        with pytest.raises(maskloop.BudgetError, match="the images need"):
            await runtime.generate("?", images=[noise(1, (4000, 3000))])
        assert len(held) == len(images)


async def test_an_evicted_request_sees_its_image_again(seer, path, monkeypatch):
    monkeypatch.setattr(limits, "KEPT_FEATURE_BYTES", 1)
    options = {"images": [ONE], "max_tokens": 150, "logprobs": 0, "logit_bias": {tiny.EOS: -100, tiny.END: -100}}
    async with Runtime.open(seer, drafts=False) as runtime:
        expected = answer(await runtime.generate("?", cache_salt="a", **options))
        async with runtime.stream("?", **options) as stream:
            await anext(stream)
            batch = runtime._host._batch
            batch._evict_all_but(())
            async for _ in stream:
                pass
        assert runtime.stats().evictions == 1
    assert same(answer(stream.result), expected)


async def test_images_count_in_the_context(runtime):
    count = runtime.count_tokens("?", images=[ONE])
    assert count == (await runtime.generate("?", images=[ONE], max_tokens=1)).usage.prompt_tokens
    assert count > runtime.count_tokens("?") + 10
    with pytest.raises(maskloop.ContextError, match="the images take"):
        await runtime.generate("?", images=[ONE], context=10)


async def test_detail_sets_how_many_tokens_an_image_has(seer, monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_PIXELS_LOW", 32 * 32)
    monkeypatch.setattr(limits, "IMAGE_PIXELS_CPU", 32 * 64)
    async with Runtime.open(seer) as runtime:
        image = noise(1, (100, 100))
        low, usual, high = (runtime.count_tokens("?", images=[image], image_detail=d) for d in ("low", None, "high"))
        part = [
            {
                "role": "user",
                "content": [{"type": "image", "image": image, "detail": "high"}, {"type": "text", "text": "?"}],
            }
        ]
        assert low <= usual < high == runtime.count_tokens(part, image_detail="low")


async def test_a_fault_in_one_image_ends_only_its_own_request(runtime, monkeypatch):
    real = Encoder._embed

    def embed(self, tile, *more):
        if set(tile.pixels) == {0}:
            raise MemoryError
        return real(self, tile, *more)

    monkeypatch.setattr(Encoder, "_embed", embed)
    damaged = bytearray(saved(noise(41), "JPEG"))
    damaged[damaged.index(b"\xff\xc4") + 5] = 255
    images = [noise(40), ONE.point(lambda _: 0), ONE.point(lambda _: 0), bytes(damaged)]
    outcomes = dict([each async for each in runtime.generate_many(enumerate(map(message, zip(images))), **SHORT)])
    assert outcomes[0].logprobs
    assert [isinstance(outcomes[n], maskloop.MaskloopError) for n in (1, 2)] == [True, True]
    assert "image 1 is truncated or damaged" in str(outcomes[3])


@pytest.mark.parametrize(
    ("prompt", "images", "cause"),
    [
        ("?", [ONE] * 65, "limit of 64 images"),
        ("?", [ONE, b"text"], "image 2 is not an image"),
        ([{"role": "system", "content": "?"}], [ONE], "no such message"),
        ([{"role": "user", "content": [{"type": "image"}]}], [ONE, ONE], "2 images, but places for 1"),
        ([{"role": "user", "content": [{"type": "image"}]}], None, "message 0 has no image"),
        ([{"role": "user", "content": [{"type": "image", "image": ONE, "detail": 3}]}], None, '"detail"'),
        ([{"role": "user", "content": [{"type": "image"}, {"type": "audio"}]}], [ONE], "text and image parts"),
        ([{"role": "assistant", "content": "a", "images": [ONE], "prefix": True}], None, "can have no image"),
    ],
)
async def test_a_wrong_request_is_refused_with_its_cause(runtime, prompt, images, cause):
    with pytest.raises(ValueError, match=cause):
        await runtime.generate(prompt, images=images)


async def test_a_template_for_text_alone_still_shows_the_image(tmp_path):
    answers = []
    for name, template in (("parts", None), ("text", tiny.TEMPLATE)):
        async with Runtime.open(seeing.save(tmp_path / name, "qwen2_5_vl", chat_template=template)) as runtime:
            answers.append(answer(await runtime.generate(message(["a", ONE, "b"]), **SHORT)))
    assert same(*answers)


async def refusal(folder):
    async with Runtime.open(folder) as runtime:
        assert (await runtime.generate("Text still works.", **SHORT)).logprobs
        with pytest.raises(maskloop.MaskloopError) as raised:
            await runtime.generate("?", images=[ONE])
    return str(raised.value)


async def test_a_model_that_cannot_see_says_why(folder, seer, tmp_path, monkeypatch):
    assert "can't see images" in await refusal(folder)
    other = tiny.save(tmp_path / "other", settings=tiny.config("llama") | {"vision_config": {}})
    assert "not supported for the family 'llama'" in await refusal(other)

    weights = mx.load(str((stripped := shutil.copytree(seer, tmp_path / "stripped")) / "model.safetensors"))
    mx.eval(text := {name: weight for name, weight in weights.items() if name.startswith("language_model")})
    mx.save_safetensors(str(stripped / "model.safetensors"), text)
    assert "vision tower can't be loaded" in await refusal(stripped)

    monkeypatch.setattr(vision, "find_spec", lambda name: name != "mlx_vlm" and importlib.util.find_spec(name))
    assert "pip install 'maskloop[vision]'" in await refusal(seer)


UNTOUCHED = """
import os, sys, maskloop
with maskloop.load(sys.argv[1]) as llm:
    llm.generate("?", images=[sys.argv[2]], max_tokens=1)
print(sorted({"torch", "mlx_vlm", "cv2"} & sys.modules.keys()), os.environ.get("TRANSFORMERS_VERBOSITY"))
"""


def test_seeing_brings_in_neither_torch_nor_mlx_vlms_patches(seer, tmp_path):
    ONE.save(tmp_path / "one.png")
    command = [sys.executable, "-c", UNTOUCHED, seer, tmp_path / "one.png"]
    assert subprocess.run(command, capture_output=True, check=True, text=True).stdout == "[] None\n"


async def test_a_scripted_runtime_records_images_and_opens_none():
    runtime = testing.scripted(["7", "8"])
    assert (await runtime.generate("Total?", images=["missing.png"], output=int)).value == 7
    assert (await runtime.generate(message([b"", "Total?"]), output=int)).value == 8
    assert runtime.calls[0].options["images"] == ["missing.png"]
