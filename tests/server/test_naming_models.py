"""Which flags belong to which model, which model a name means, and how long `keep_alive` is."""

import math

import pytest

from maskloop.server.durations import parse_keep_alive
from maskloop.server.names import Names
from tests.server.test_daemon import settings


def models(line):
    return [each.model_dump(exclude_defaults=True) for each in settings(*line.split()).models]


def test_one_model_takes_its_flags_in_any_order_and_stays_loaded(monkeypatch):
    monkeypatch.setenv("MASKLOOP_ALIAS", "unused")
    wanted = {"model": "m", "aliases": ("a", "b", "c"), "revision": "r", "adapter": "f", "context": 9, "quantize": 4}
    assert models("--alias a --revision r --context 9 --model m --alias b,c --adapter f --quantize 4") == [wanted]
    assert settings("--model", "m").idle_seconds == math.inf


def test_a_flag_belongs_to_the_model_before_it_and_the_context_may_be_for_all(monkeypatch):
    monkeypatch.setenv("MASKLOOP_QUANTIZE", "8")
    assert models(
        "--context 9 --alias a --model m --context 7 --model n --alias b --revision r --quantize 4 --model o"
    ) == [
        {"model": "m", "aliases": ("a",), "context": 7, "quantize": 8},
        {"model": "n", "aliases": ("b",), "revision": "r", "context": 9, "quantize": 4},
        {"model": "o", "context": 9, "quantize": 8},
    ]


def test_the_variable_lists_models_unless_its_comma_is_in_a_folders_name(monkeypatch, tmp_path):
    monkeypatch.setenv("MASKLOOP_MODEL", "m, n")
    monkeypatch.setenv("MASKLOOP_ALIAS", "a")
    assert models("") == [{"model": "m", "aliases": ("a",)}, {"model": "n"}]
    assert (settings().idle_seconds, settings("--keep-alive", "-1").idle_seconds) == (300, math.inf)
    assert models("--model o") == [{"model": "o", "aliases": ("a",)}]
    (folder := tmp_path / "m,n").mkdir()
    monkeypatch.setenv("MASKLOOP_MODEL", str(folder))
    assert len(models("")) == 1


def test_a_model_flag_takes_commas_beside_another():
    pair = [{"model": "m", "aliases": ("a",), "context": 9}, {"model": "n", "context": 9}]
    assert models("--model m,n --alias a --context 9") == pair
    assert models("--model m,n --alias a --context 9 --model o") == [*pair, {"model": "o"}]


def test_a_bad_keep_alive_or_an_empty_model_is_named():
    with pytest.raises(ValueError, match=r"--keep-alive must be a number of seconds or a duration.*not 'soon'"):
        settings("--keep-alive", "soon")
    with pytest.raises(ValueError, match="one --model is empty"):
        settings("--model", "m", "--model", "")


def test_an_alias_wins_over_a_last_part_and_names_a_model_that_is_given_twice():
    names = Names([("org/base", ()), ("org/base", ("tuned",)), ("org/other", ("base",))])
    assert names.listed == [["org/base"], ["tuned"], ["org/other", "base"]]
    assert list(map(names.find, [None, "ORG/base:latest", "tuned", "base", "other"])) == [0, 0, 1, 2, 2]


@pytest.mark.parametrize(
    ("given", "message"),
    [([("m", ()), ("M", ())], "is given twice"), ([("m", ("a",)), ("n", ("A:latest",))], "two models have the name")],
)
def test_a_name_that_two_models_would_share_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        Names(given)


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        *[(90, 90), (0.5, 0.5), ("90", 90), ("5m", 300), ("1h30m", 5400), ("1.5h", 5400), ("+2m0.5s", 120.5)],
        *[("300ms", 0.3), ("7\u00b5s", 7e-6), (0, 0), ("0", 0), ("0s", 0), ("-0s", 0)],
        *[(-1, math.inf), ("-1", math.inf), ("-1m", math.inf), (1e30, math.inf), ("2562047h47m16.9s", math.inf)],
    ],
)
def test_keep_alive_is_seconds_or_a_go_duration(given, seconds):
    assert parse_keep_alive(given) == pytest.approx(seconds)


@pytest.mark.parametrize("given", ["", "m", "5 m", "1d", "1h30", "5M", "1h-5m", "nan", "1" * 200, math.nan, True, [1]])
def test_any_other_keep_alive_is_refused(given):
    with pytest.raises(ValueError, match="must be a number of seconds"):
        parse_keep_alive(given)
