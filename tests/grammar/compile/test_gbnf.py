import re

import pytest

from maskloop import ConstraintError, Gbnf
from tests.support import tiny
from tests.support.masks import allows, open_tokens


@pytest.mark.parametrize(
    ("text", "good", "bad"),
    [
        ('root ::= "a" gap "b"\ngap ::= | " " | "\\n" [ \\t]{0,2} |', ["ab", "a b", "a\n\t b"], ["a\n   b"]),
        ('root ::= (\n  "x" | # one (\n  "y"\n)+ end-1\r\nend-1 ::=\r\n  "#"', ["xy#"], ["#"]),
        ("root ::= [-+*/] [a-] [\\]\\[] [^\\x00-\\x7F] .", ["--]é\n", "*a[🌲a"], ["-b]éa", "--]aa"]),
        ('root ::= "ab"{2} "c"{1,} "d"{ 0 , 1 } ""', ["ababc", "ababccd"], ["abbc", "abab"]),
        ('root ::= "\\u00e9\\U0001F332\\"\\\\" ("a"?)*', ['é🌲"\\aa'], ["é"]),
        ('root ::= "(" root ")" root | ""', ["", "(()())()"], ["(()"]),
        ('root ::= Token\nToken ::= [ぁ-ゟ]{200} | "a"', ["a", "ぁ" * 200], ["ぁ" * 199]),
        ('root ::= "a"' + "?" * 2000, ["", "a"], ["aa"]),
        ('root ::= "a"{130}{2}', ["a" * 260], ["a" * 130]),
    ],
)
def test_llama_cpps_dialect_is_read(compile_, text, good, bad):
    grammar = compile_(Gbnf(text))
    assert [text for text in good + bad if allows(grammar, text)] == good


def test_an_alternative_that_cannot_end_is_never_entered(compile_):
    grammar = compile_(Gbnf('root ::= "x" | "y" endless\nendless ::= "z" endless'))
    assert open_tokens(grammar.matcher()).tolist() == [ord("x")]


def test_tokens_are_named_by_id(compile_):
    word = tiny.token("ab")
    matcher = compile_(Gbnf(f"root ::= <[{word},48-49]> !<[{word}]>")).matcher()
    assert open_tokens(matcher).tolist() == [48, 49, word]
    assert matcher.accept(word)
    assert open_tokens(matcher).tolist() == [token for token in range(tiny.EOS) if token != word]


def test_a_special_token_can_be_excluded(compile_):
    assert open_tokens(compile_(Gbnf(f"root ::= !<[{tiny.EOS}]>")).matcher()).tolist() == list(range(tiny.EOS))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('root ::= "a"\n  | missing', 'line 2, column 5: the rule "missing" is not defined'),
        ('root ::= "a"\nroot ::= "b"', 'line 2, column 1: the rule "root" is defined twice'),
        ('root = "a"', "expected a rule"),
        ('root ::= ("a"', "this ( is never closed"),
        ('root ::= "a', 'this " is never closed'),
        ('root ::= "a")', "but found ')'"),
        ("root ::= [\\d]", "\\d is not an escape"),
        ("root ::= [z-a]", "runs backwards"),
        ('root ::= "a"{3,1}', "is no count"),
        ("root ::= *", "but found '*'"),
        ("root ::= <[9999]>", "not among the model's 288 tokens"),
        ("root ::= <turn>", "special tokens have none"),
    ],
)
def test_a_fault_is_reported_with_its_place(compile_, text, reason):
    with pytest.raises(ConstraintError, match=re.escape(reason)):
        compile_(Gbnf(text))
