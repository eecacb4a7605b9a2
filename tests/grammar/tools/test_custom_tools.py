"""Strings that a Lark grammar or a regex holds, and the custom tools made of them. The oracles are lark and `re`."""

import json
import random
import re

import pytest

import maskloop
from maskloop import ConstraintError, ToolCall
from maskloop.errors import ArgumentError
from maskloop.grammar.compile.compiler import Compiler
from maskloop.grammar.tools.declarations import read_tools
from maskloop.grammar.tools.formats import FORMATS
from maskloop.grammar.tools.offer import Offer
from tests.grammar.compile.test_lark import ARITHMETIC, mutants, oracle, texts
from tests.support.masks import allows, passes, wander

EDITS = r"""
start: "== edits\n" edit+ "== done" "\n"?
edit: "new " REST "\n" added+ | "drop " REST "\n"
added: ">" REST? "\n"
REST: /[^\n]+/
"""
AN_EDIT = '== edits\nnew a b.py\n>print("é\\t😀" < 1)\n>\n>\t{}\ndrop 42\n== done'


def custom(definition, syntax="lark", name="edit"):
    return {"type": "custom", "name": name, "format": {"type": "grammar", "syntax": syntax, "definition": definition}}


@pytest.fixture(scope="module")
def offered(vocabulary):
    """Gives the grammar of one call of a tool, and a function that writes a call with some input."""
    compiler = Compiler(vocabulary)

    def offered(tool, format_):
        offer = Offer(format_, {name: each.parameters.spec for name, each in read_tools([tool]).items()}, True, 1)
        return compiler.compile(offer.spec()), lambda text: offer.form.write([(tool["name"], {"input": text})])

    return offered


@pytest.mark.parametrize("format_", FORMATS)
def test_an_input_fits_its_grammar_in_every_format(offered, format_):
    (grammar, write), parses, rng = offered(custom(EDITS), format_), oracle(EDITS), random.Random(0)
    assert allows(grammar, write(AN_EDIT))
    assert grammar.check(write(AN_EDIT)) == [ToolCall("edit", {"input": AN_EDIT})]
    for text in (each for _ in range(4) for each in mutants(AN_EDIT, rng)):
        assert grammar.admits(write(text)) == passes(grammar, write(text)) == parses(text), text


@pytest.mark.parametrize("format_", ["qwen_3", "qwen_3_5", "gemma_4"])
@pytest.mark.parametrize(
    ("source", "alphabet"),
    [
        (ARITHMETIC, "(1)+ a"),
        ("start: ESCAPED_STRING+\n%import common.ESCAPED_STRING", '"\\\na'),
        ('start: | "\\\\" start "\\"" start', '\\"'),
        ('start: x x "\\n" x\nx: y | x "é"\ny: | "😀" | y y', "é😀\n"),
        ("start: A A\nA: /[ab]{2,3}/\n%ignore /\\t/", "ab\t"),
    ],
    ids=["arithmetic", "escapes", "brackets", "empty rules", "counts"],
)
def test_masks_and_the_final_check_each_allow_what_lark_parses(offered, format_, source, alphabet):
    (grammar, write), parses, rng = offered(custom(source), format_), oracle(source), random.Random(1)
    for text in texts(alphabet, 120):
        assert grammar.admits(write(text)) == passes(grammar, write(text)) == parses(text), text
    for reply in filter(None, (wander(grammar, rng, 130) for _ in range(4))):
        assert parses(grammar.check(reply)[0].arguments["input"])


@pytest.mark.parametrize(("format_", "tag"), [("mimo", "</parameter>"), ("gemma_4", '<|"|>')])
@pytest.mark.parametrize(
    "source", ["start: /.+/s", "start: /./s+", 'start: | start /[^>]+/ ">"?', 'start: (/[^<]/ | "<" start ">")*']
)
def test_a_bare_input_never_holds_the_tag_that_ends_it(offered, format_, tag, source):
    (grammar, write), parses = offered(custom(source), format_), oracle(source)
    for text in [*texts([tag[0], tag[1:3], tag[3:-1], tag[-1]], 341)[1::2], tag, f"<{tag}>", f"a{tag[:-1]}a>"]:
        assert grammar.admits(write(text)) == (tag not in text and parses(text)), text


@pytest.mark.parametrize("format_", ["llama", "glm_4_7", "gemma_4"])
def test_a_regex_must_match_the_whole_input(offered, format_):
    grammar, write = offered(custom(regex := r'\d+|"\n?', "regex"), format_)
    for text in texts('1"\na', 90):
        assert grammar.admits(write(text)) == passes(grammar, write(text)) == bool(re.fullmatch(regex, text)), text


def test_a_long_input_is_checked_though_its_terminals_can_be_empty(offered):
    grammar, write = offered(custom('start: line+\nline: "+" /.*/ "\\n"'), "qwen_3")
    text = "+\n+a line\n" * 1000 + f"+{'x' * 20_000}\n"
    assert (passes(grammar, write(text)), passes(grammar, write(text[:-1]))) == (True, False)


def test_other_rules_beside_a_grammar_are_checked_after():
    nested = {"type": "string", "x-lark": 'start: "(" start? ")"'}
    assert not maskloop.check(nested).checked_after
    report = maskloop.check(nested | {"maxLength": 2})
    assert [rule.keyword for rule in report.checked_after] == ["maxLength"]
    assert (report.accepts('"()"'), report.allows('"(())"'), report.accepts('"(())"')) == (True, True, False)
    listed, negated = maskloop.check(nested | {"enum": ["()", "("]}), maskloop.check({"type": "string", "not": nested})
    assert (listed.allows('"()"'), listed.allows('"("')) == (True, False)
    assert (negated.accepts('"()"'), negated.accepts('"("')) == (False, True)


def test_a_grammar_may_hold_a_schema(offered):
    grammar, write = offered(custom('start: "say " %json {"type": "string", "maxLength": 200}'), "qwen_3")
    for said, fits in (('a"\n', True), ("a" * 200, True), ("a" * 201, False), (1, False)):
        reply = write(f"say {json.dumps(said)}")
        assert grammar.admits(reply) == passes(grammar, reply) == fits


@pytest.mark.parametrize(
    ("tool", "error", "reason"),
    [
        (custom("start: missing"), ConstraintError, "'edit'.*line 1, column 8: unknown name 'missing'"),
        (custom("start: <[5]>"), ConstraintError, "the token <.5.> can't be used"),
        (custom("start[max_tokens=3]: /a+/"), ConstraintError, "max_tokens or max_chars can't be used"),
        (custom('start: %regex {"substring_chars": "ab"}'), ConstraintError, "%regex can't be used"),
        (custom("(", "regex"), ConstraintError, "doesn't compile"),
        (custom('root ::= "a"', "gbnf"), ArgumentError, '"lark" or "regex"'),
        ({"type": "custom", "custom": {"name": "edit"}}, ArgumentError, "Responses API's form"),
    ],
)
def test_a_grammar_that_cannot_be_enforced_is_refused(offered, tool, error, reason):
    with pytest.raises(error, match=reason):
        offered(tool, "qwen_3")


def test_the_model_is_shown_the_grammar_where_every_template_looks():
    (tool,) = read_tools([custom(EDITS)]).values()
    (shown,) = tool.declaration()["function"]["parameters"]["properties"].values()
    assert shown.keys() == {"type", "description"}
    assert EDITS.rstrip() in shown["description"]
