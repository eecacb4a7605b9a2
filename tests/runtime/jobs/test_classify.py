"""`classify`, on a made-up model whose bias and knowledge are known, and on a tiny real one."""

import asyncio
import enum
import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest

import maskloop
from maskloop import Choice, ContextError, MaskloopError, ModelError, Result, limits, testing
from maskloop.runtime.jobs.calls import Jobs
from maskloop.runtime.jobs.classify.calibration import PLAIN_TEXTS
from maskloop.types import Usage
from tests.support import tiny

LABELS = ["sport", "money", "rain"]


class Model(Jobs):
    """It gives a word that is in the text `knows` more in log-odds, and a word that it `likes` that much more always.

    Like a real model, it loses most of its likes where the prompt has shown each answer.
    """

    def __init__(self, likes=None, knows=2.0):
        self.likes, self.knows = likes or {}, knows
        self.requests = []
        self.running = self.most_running = 0

    async def wait(self, text):
        await asyncio.sleep(1e-9)

    async def generate(self, prompt, *, output, **options):
        self.requests.append((prompt, list(output.options), options))
        text, ask = prompt[-1]["content"].rsplit("\n", 1)
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            await self.wait(text)
        finally:
            self.running -= 1
        shown = {message["content"] for message in prompt if message["role"] == "assistant"}
        if output.options == ["Yes", "No"]:
            scores = [self.score(ask, text, 1), 0]
        else:
            scores = [self.score(answer, text, 0.1 if answer in shown else 1) for answer in output.options]
        weights = [math.exp(score - max(scores)) for score in scores]
        shares = {answer: weight / sum(weights) for answer, weight in zip(output.options, weights, strict=True)}
        usage = Usage(prompt_tokens=10, completion_tokens=1, cached_tokens=4, forward_passes=2)
        return Result(text="", finish_reason="length", usage=usage, logprobs=None, probabilities=shares)

    def score(self, said, text, partiality):
        known = sum(self.knows for word in LABELS if word in said and word in text)
        return known + partiality * sum(amount for word, amount in self.likes.items() if word in said)

    @property
    def calibrations(self):
        """How often a calibration has begun, for one label."""
        return sum(
            PLAIN_TEXTS[0] in prompt[-1]["content"] and prompt[0]["role"] == "user" for prompt, _, _ in self.requests
        )

    async def _measure(self, prompt, output, options):
        raise AssertionError("classify needs only generate")


class Slow(Model):
    async def wait(self, text):
        await asyncio.sleep(10)


def on_virtual_time(scenario):
    def test():
        testing.run(lambda _: scenario())

    return test


async def test_the_text_outweighs_a_stronger_liking_and_the_result_agrees_with_itself():
    model = Model(likes={"sport": 6})
    result = await model.classify("rain today", LABELS)
    assert (result.text, result.value, result.finish_reason, result.overruled) == ("rain", "rain", "stop", {})
    assert list(result.probabilities) == LABELS
    assert sum(result.probabilities.values()) == pytest.approx(1)
    assert result.confidence[""].probability == max(result.probabilities.values())
    assert not result.confidence[""].doubtful
    assert (await model.classify("nothing much", LABELS)).confidence[""].doubtful
    assert (await model.classify("rain today", LABELS, confidence=False)).confidence is None


async def test_usage_is_that_of_the_texts_own_requests_so_the_first_result_equals_the_next():
    model = Model()
    first = await model.classify("rain", LABELS)
    model.requests.clear()
    assert await model.classify("rain", LABELS) == first
    assert first.usage.prompt_tokens == 10 * len(model.requests)
    assert first.usage.forward_passes == 2 * len(model.requests)


async def test_a_label_for_everything_else_still_wins_where_nothing_fits():
    model = Model(likes={"other": 8}, knows=20)
    results = [await model.classify(text, [*LABELS, "other"]) for text in ("a cat", "money back")]
    assert [result.value for result in results] == ["other", "money"]


@pytest.mark.parametrize("many", [False, True])
@pytest.mark.parametrize("likes", [{}, {"sport": -5000}])
async def test_probabilities_that_underflow_still_give_an_answer(many, likes):
    result = await Model(likes, knows=2000).classify("money", LABELS, many=many)
    assert result.value == (["money"] if many else "money")
    assert all(0 <= share <= 1 for share in result.probabilities.values())


async def test_scores_that_are_not_numbers_are_the_models_fault():
    with pytest.raises(ModelError, match="no probabilities"):
        await Model(knows=math.nan).classify("money", LABELS)


@pytest.mark.parametrize("knows", [0.5, 15])
async def test_many_gives_the_labels_that_apply_in_their_order_whatever_the_model_likes(knows):
    model = Model(likes={"money": 4, "rain": -20}, knows=knows)
    result = await model.classify("rain stopped the sport", LABELS, many=True)
    assert result.value == json.loads(result.text) == ["sport", "rain"]
    assert [share > 0.5 for share in result.probabilities.values()] == [True, False, True]
    assert result.confidence["/1"].probability == result.probabilities["rain"]
    assert (await model.classify("a cat", LABELS, many=True)).value == []


@pytest.mark.parametrize("many", [False, True])
async def test_one_label_is_enough(many):
    assert (await Model().classify("rain", ["rain"], many=many)).value == (["rain"] if many else "rain")


class Topic(enum.Enum):
    A = "sport"
    B = "rain"


@pytest.mark.parametrize(
    ("labels", "value"),
    [
        (Topic, Topic.B),
        ({Topic.A: "games", Topic.B: None}, Topic.B),
        (Literal["sport", "rain"], "rain"),
        (Choice(LABELS), "rain"),
        (set(LABELS), "rain"),
        ((label for label in LABELS * 2), "rain"),
        (["SPORT_NEWS", "RAIN_NEWS"], "RAIN_NEWS"),
        (["GoToSport", "GoInRain"], "GoInRain"),
        ({"Q1": "All about sport.", "Q2": "All about rain."}, "Q2"),
        (["sport", "rain_x", "rain x"], "rain_x"),
    ],
)
async def test_labels_come_in_many_forms_and_go_back_as_they_came(labels, value):
    assert (await Model().classify("rain", labels)).value == value


async def test_an_enum_of_numbers_goes_by_its_names():
    kinds = enum.IntEnum("Kind", "SPORT RAIN")
    result = await Model().classify("rain", kinds, examples=[("wet", kinds.RAIN), ("goal", "SPORT")])
    assert (result.value, result.text, list(result.probabilities)) == (kinds.RAIN, "RAIN", ["SPORT", "RAIN"])


@pytest.mark.parametrize("many", [False, True])
async def test_all_that_the_caller_says_reaches_the_model_before_the_text(many):
    model = Model()
    labels, examples = {"sport": "with a ball", "rain": None}, [("a fine goal", ["sport"] if many else "sport")]
    for text in ("zebra", "yak"):
        model.requests.clear()
        await model.classify(text, labels, "Sort the news.", examples, many, system="Be fair.", context=999)
    prompts = [json.dumps(prompt) for prompt, _, _ in model.requests]
    assert all(options["system"] == "Be fair." and options["context"] == 999 for _, _, options in model.requests)
    assert all(prompt.count("yak") == 1 for prompt in prompts)
    fixed = "".join(prompt.partition("yak")[0] for prompt in prompts)
    assert all(said in fixed for said in ("with a ball", "Sort the news.", "a fine goal"))
    if many:
        assert len({prompt.partition("yak")[0] for prompt in prompts}) == 1


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"labels": "spam"}, "must be a list of strings"),
        ({"labels": list[str]}, "must be a list of strings"),
        ({"labels": []}, "no labels"),
        ({"labels": ["a", 2]}, "label 2 is not a string"),
        ({"labels": ["a", " "]}, "is blank"),
        ({"labels": {"a": 1}}, "description of the label 'a'"),
        ({"text": " \n"}, "text to classify is blank"),
        ({"text": ["a", "b"]}, "must be one string, not list"),
        ({"instructions": ["a"]}, "instructions must be a string"),
        ({"many": "yes"}, "many must be True or False"),
        ({"examples": [("wet", "rainy")]}, "example 0 has the label 'rainy'.*did you mean 'rain'"),
        ({"examples": [("wet", ["rain", "snow"])], "many": True}, "the label 'snow'"),
        ({"examples": [("wet", ["rain"])]}, "pass many=True"),
        ({"examples": ("wet", "rain")}, r"example 0 must be a \(text, label\) pair"),
        ({"examples": {"wet": "rain"}}, r"items\(\)"),
        ({"examples": [("", "rain")]}, "text of example 0 is blank"),
        ({"temperature": 0.7}, "temperature can't apply"),
        ({"max_tokens": 5}, "max_tokens can't apply"),
        ({"timeout": -1}, "timeout can't be -1"),
    ],
)
async def test_a_bad_argument_is_refused_before_any_request(arguments, said):
    model, scripted = Model(), testing.scripted([])
    for runtime in (model, scripted):
        with pytest.raises(ValueError, match=said) as caught:
            await runtime.classify(**{"text": "rain", "labels": LABELS} | arguments)
        assert isinstance(caught.value, MaskloopError)
    assert model.requests == scripted.calls == []


async def test_the_bias_is_measured_once_for_each_task_and_salt():
    model = Model()
    await asyncio.gather(*(model.classify(f"text {number}", LABELS) for number in range(20)))
    await model.classify("more", tuple(LABELS), timeout=60, temperature=0, seed=1)
    assert model.calibrations == 1
    changes = [{"instructions": "Sort."}, {"examples": [("wet", "rain")]}, {"system": "Hi."}, {"cache_salt": "a"}]
    for count, change in enumerate([{"labels": dict.fromkeys(LABELS, "news")}, *changes], 2):
        for _ in range(2):
            await model.classify(**{"text": "rain", "labels": LABELS} | change)
        assert model.calibrations == count
    model.requests.clear()
    await model.classify("rain", LABELS, cache_salt="b")
    assert {options["cache_salt"] for _, _, options in model.requests} == {"b"}


async def test_only_recent_calibrations_are_kept(monkeypatch):
    monkeypatch.setattr(limits, "KEPT_CALIBRATIONS", 2)
    model, counts = Model(), []
    for instructions in "abacab":
        await model.classify("rain", LABELS, instructions)
        counts.append(model.calibrations)
    assert counts == [1, 2, 2, 3, 3, 4]


async def test_hundreds_of_labels_take_few_requests_at_a_time():
    model, labels = Model(), [f"topic {number}" for number in range(100)] + ["rain"]
    assert (await model.classify("rain", labels)).value == "rain"
    assert len(model.requests) < 40
    assert (await model.classify("rain", labels, many=True)).value == ["rain"]
    assert model.most_running == limits.CLASSIFY_REQUESTS


@on_virtual_time
async def test_cancelling_any_caller_at_any_time_stops_its_requests_and_harms_no_other():
    for many in (False, True):
        expected = await Model().classify("rain", LABELS, many=many)
        for victim, seconds in [(0, 0), (0, 5), (0, 15), (1, 5), (1, 15)]:
            model = Slow()
            callers = [asyncio.create_task(model.classify("rain", LABELS, many=many)) for _ in range(3)]
            await asyncio.sleep(seconds)
            (cancelled := callers.pop(victim)).cancel()
            assert await asyncio.gather(*callers) == [expected] * 2
            assert cancelled.cancelled()

        model = Slow()
        alone = asyncio.create_task(model.classify("rain", LABELS, many=many))
        await asyncio.sleep(5)
        assert model.running
        alone.cancel()
        await asyncio.wait([alone])
        assert not model.running
        assert await model.classify("rain", LABELS, many=many) == expected


@on_virtual_time
async def test_a_failed_calibration_fails_only_the_caller_that_ran_it():
    class FailsOnce(Slow):
        fault = ModelError("lost")

        async def wait(self, text):
            await super().wait(text)
            if fault := self.fault:
                self.fault = None
                raise fault

    model = FailsOnce()
    first, *others = await asyncio.gather(*(model.classify("rain", LABELS) for _ in range(3)), return_exceptions=True)
    assert first is FailsOnce.fault
    assert [result.value for result in others] == ["rain", "rain"]
    assert (model.calibrations, model.running) == (2, 0)


@on_virtual_time
async def test_a_timeout_covers_the_whole_call_and_the_wait_for_another_caller():
    model, now = Slow(), asyncio.get_running_loop().time

    async def times_out(timeout):
        started = now()
        with pytest.raises(TimeoutError, match=f"timeout of {timeout} s") as caught:
            await model.classify("rain", LABELS, timeout=timeout)
        assert isinstance(caught.value, MaskloopError)
        assert now() - started == pytest.approx(timeout)

    *_, patient = await asyncio.gather(times_out(15), times_out(12), model.classify("rain", LABELS))
    assert (patient.value, model.running) == ("rain", 0)


def test_callers_on_other_threads_and_loops_share_one_calibration():
    begun, waiting = threading.Event(), threading.Event()

    class Gated(Model):
        async def wait(self, text):
            begun.set()
            await asyncio.to_thread(waiting.wait)

    async def later():
        gone, kept = [asyncio.create_task(model.classify("sport", LABELS)) for _ in range(2)]
        await asyncio.sleep(0)
        gone.cancel()
        await asyncio.wait([gone])
        waiting.set()
        return await kept

    model = Gated()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(asyncio.run, model.classify("rain", LABELS))
        begun.wait()
        assert (asyncio.run(later()).value, first.result().value) == ("sport", "rain")
    assert asyncio.run(model.classify("money", LABELS)).value == "money"
    assert model.calibrations == 1


async def test_a_loaded_model_classifies_from_a_shared_prefix_and_leaves_nothing(tmp_path, shared_workers):
    shape = {"max_position_embeddings": 2048}
    folder = tiny.save(tmp_path, tiny.model("llama", **shape), tiny.config("llama", **shape))
    async with maskloop.Runtime.open(folder) as runtime:
        one = await runtime.classify("a cat", ["a", "b"])
        assert one.probabilities[one.value] >= 0.5
        assert sum(one.probabilities.values()) == pytest.approx(1)
        text = "a long text, " * 30
        several = await runtime.classify(text, ["a", "b", "c"], many=True)
        assert list(several.probabilities) == ["a", "b", "c"]
        # A token is about a byte here.
        assert len(text) < several.usage.prompt_tokens - several.usage.cached_tokens < 2 * len(text)
        with pytest.raises(ContextError):
            await runtime.classify(text * 10, ["a", "b"])
        assert runtime.stats().requests == 0
