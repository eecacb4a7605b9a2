"""Regexes and formats. The oracles are `re`, JavaScript where Node is installed, and `jsonschema`'s format checkers."""

import itertools
import json
import os
import random
import re
import shutil
import subprocess

import pytest
from jsonschema import Draft202012Validator

from maskloop import AnswerError, ConstraintError, Regex
from maskloop.grammar.compile.lowering import lower
from maskloop.grammar.compile.regular import pattern
from maskloop.grammar.compile.schema import formats
from maskloop.grammar.spec.constraint import resolve
from tests.support.masks import allows, wander

PATTERNS = int(os.environ.get("PATTERNS", "150"))
TEXTS = ["".join(text) for size in range(4) for text in itertools.product("abA1 \né", repeat=size)][1:]
ATOMS = [*"aab1 .é", r"\n", r"\d", r"\w", r"\W", r"\s", r"\S", "[ab]", "[^a]", r"[^\W1]", r"[\s\S]", r"[A-a\d]"]
MARKS = ["^", "$", r"\b", r"\B", "(?<=a)", "(?<![ab])", "(?<!ab)"]


def random_pattern(rng, depth=3):
    def piece():
        if rng.random() < 0.12:
            return rng.choice(MARKS)
        if depth and rng.random() < 0.1:
            return f"(?{rng.choice('=!')}{random_pattern(rng, depth - 1)})"
        atom = f"({random_pattern(rng, depth - 1)})" if depth and rng.random() < 0.3 else rng.choice(ATOMS)
        return atom + rng.choice(["", "", "", "*", "+", "?", "*?", "{2}", "{0,2}", "{1,3}", "{2,}"])

    return "|".join("".join(piece() for _ in range(rng.randrange(4))) for _ in range(rng.choice([1, 1, 2])))


def test_a_regex_admits_what_python_matches(compile_):
    for seed in range(PATTERNS):
        rng = random.Random(seed)
        source = rng.choice(["", "", "(?i)", "(?s)", "(?m)", "(?a)", "(?ix)"]) + random_pattern(rng)
        try:
            expected = list(filter(re.compile(source).fullmatch, TEXTS))
        except re.error:
            continue
        try:
            grammar, exact = compile_(Regex(source)), not lower(resolve(Regex(source)).spec).checked_after
        except ConstraintError:
            assert not expected, source
            continue
        admitted = list(filter(grammar.admits, TEXTS))
        assert admitted == expected if exact else set(admitted) >= set(expected), source
        assert list(filter(pattern.python(source).matches, TEXTS)) == expected, source
        if exact and (text := wander(grammar, rng, 12)):
            assert re.fullmatch(source, text), (source, text)


@pytest.mark.skipif(not shutil.which("node"), reason="Node is the oracle")
def test_a_schemas_pattern_matches_what_javascript_does():
    sources = [random_pattern(random.Random(seed)) for seed in range(PATTERNS)]
    script = "const [p, t] = JSON.parse(fs.readFileSync(0)); p.map(s => t.map(x => +RegExp(s).test(x)).join('')).join()"
    done = subprocess.run(["node", "-p", script], input=json.dumps([sources, TEXTS]), capture_output=True, text=True)
    for source, bits in zip(sources, done.stdout.strip().split(","), strict=True):
        assert "".join(str(int(pattern.ecma(source).matches(text))) for text in TEXTS) == bits, source


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        (r"^\d\w$", ["1_"], ["٣a", "1é"]),
        ("^a$", ["a"], ["a\n"]),
        ("^.$", ["🌲", "\t"], ["\r", "\u2028"]),
        (r"^\s$", ["\ufeff", "\xa0"], ["\x1c"]),
        ("^[^]$|[]", ["\n"], ["", "ab"]),
        ("^a{,2}$", ["a{,2}"], ["a"]),
        (r"^[\w-.]\-\/\cJ\0$", ["--/\n\0", ".-/\n\0"], [",-/\n\0"]),
        (r"^\ud83c\udf32\u{1F332}[\u{1F330}-\u{1F335}]$", ["🌲🌲🌲"], ["🌲🌲🌶"]),
        (r"^\p{Lu}[\p{L}\d]\P{L}$", ["Éж!", "A1 "], ["éж!", "AAA"]),
        (r"^(a)?\1b{i}$", ["b{i}", "aab{i}"], ["ab{i}", "aab"]),
        (r"^(?i)a\ud83c?$", ["A"], ["b"]),
        (r"^(?<x>[ab])\k<x>$", ["aa"], ["ab", "cc"]),
        (r"(?i)\Aab(?s:.).\z", ["Ab\nc"], ["abc\n"]),
        ("^[a-z ]{2,300}$", ["ab", "a" * 300], ["a", "a" * 301, "a\n"]),
        ("^(a|b)*a[ab]{12}$", ["a" + "b" * 12], ["b" * 13]),
    ],
)
def test_a_pattern_follows_ecma_262_on_the_decoded_string(compile_, source, good, bad):
    grammar = compile_({"type": "string", "pattern": source})

    def accepts(text):
        try:
            return allows(grammar, text) and grammar.check(text) == []
        except AnswerError:
            return False

    for escaped in (True, False):
        assert [text for text in good + bad if accepts(json.dumps(text, ensure_ascii=escaped))] == good


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        (re.compile("a b # c\n.", re.I | re.S | re.X), ["Ab\n"], ["a b\n"]),
        (r"\d[^\d]", ["1a"], ["٣a", "1٣"]),
        (r"(?!\d)\w", ["é"], ["٣"]),
        (r"\p{Greek}+(?<n>[\p{Lu}_])\z", ["λΩ", "λ_"], ["aΩ"]),
        (r"(\w+\s?){1,100}", ["ab " * 100], ["ab " * 101]),
        (r"x{3000}(yz){2,2000}", ["x" * 3000 + "yzyz"], ["x" * 2999 + "yzyz", "x" * 3000 + "yz" * 2001]),
    ],
)
def test_a_regex_is_read_as_python_users_mean_it(compile_, source, good, bad):
    assert list(filter(compile_(Regex(source)).admits, good + bad)) == good


def test_a_backreference_is_checked_after(compile_):
    output = Regex(r"""(['"])a+\1""")
    assert [str(rule) for rule in lower(resolve(output).spec).checked_after] == ["regex"]
    compile_(output).check("'a'")
    with pytest.raises(AnswerError, match="doesn't match the regex"):
        compile_(output).check("'a\"")


@pytest.mark.parametrize("source", [r"(.)(?!\1\w).*", r"(?i:(a))\1{e}?", r"([^a])(?i:\1)", r"(?>a+)a?|(b)?(?(1)A|²)"])
def test_what_no_automaton_decides_is_still_read_as_python_reads_it(source):
    texts = ["aa²", "ab²", "AA", "AA{e", "aA", "Aa", "aa", "bA", "²", "b²"]
    assert list(filter(pattern.python(source).matches, texts)) == list(filter(re.compile(source).fullmatch, texts))


def test_a_pattern_that_would_backtrack_for_ever_is_decided_by_its_automaton():
    assert pattern.ecma("^((a+)+b|a*!)$").matches("a" * 5000 + "!")


FORMATS = {
    "date": (["2000-02-29", "0001-12-31"], ["1900-02-29", "0000-01-01", "2031-4-01"]),
    "time": (["23:59:59.5+01:00", "00:00:00z"], ["24:00:00Z", "12:00:00"]),
    "date-time": (["2024-02-29T01:02:03Z"], ["2023-02-29T01:02:03Z", "2024-02-29 01:02:03Z"]),
    "duration": (["P1Y2M3DT4H5M6S", "P2W"], ["P", "PT", "P1H", "P1W1D"]),
    "email": (["a.b+c@d-e.org", '"a b"@[1.2.3.4]'], ["a..b@c", "a@-b", "a"]),
    "idn-email": (["é@例.jp"], ["é"]),
    "hostname": (["a-b.c9"], ["-a", "a_b", "a..b", "a" * 64, "xn--X"]),
    "idn-hostname": (["例え.jp"], ["☃☃\u302e", "-é"]),
    "ipv4": (["255.0.10.9"], ["256.0.0.1", "01.1.1.1", "1.1.1"]),
    "ipv6": (["::", "1:2:3:4:5:6:7::", "::ffff:1.2.3.4", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2:3:4:5:6:7", "12345::"]),
    "uri": (["https://u:p@[::1]:80/a%20b?c=d#e", "urn:x:y", "file:///a"], ["//a/b", "http://a b", "a:%zz"]),
    "uri-reference": (["", "../a?b", "//a", "#f"], ["\\a", "1a:b"]),
    "iri": (["http://é.org/ü"], ["/é"]),
    "iri-reference": (["/é"], ["\\é"]),
    "uri-template": (["/a/{b}{?c,d:3}"], ["/a/{b"]),
    "uuid": (["123e4567-E89B-12d3-a456-426614174000"], ["123e4567e89b12d3a456426614174000"]),
    "json-pointer": (["", "/a~1b/0"], ["a", "/~2"]),
    "relative-json-pointer": (["0#", "12/a"], ["/a", "01"]),
    "regex": (["^(a|b)+$"], ["(a"]),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_standard_format_is_enforced(compile_, name):
    (good, bad), own = FORMATS[name], formats.named(name)
    grammar = compile_({"type": "string", "format": name})
    assert all(allows(grammar, json.dumps(text)) for text in good)
    assert list(filter(own.matches, good + bad)) == good
    if own.exact:
        assert not any(allows(grammar, json.dumps(text)) for text in bad)
    # For these two, jsonschema's checkers refuse some numbers that the RFCs allow.
    if own.exact and name not in ("uri-template", "relative-json-pointer"):
        for text in filter(None, (wander(grammar, random.Random(seed)) for seed in range(PATTERNS // 10))):
            assert Draft202012Validator.FORMAT_CHECKER.conforms(json.loads(text), name), text
