"""Lark grammars, against the lark package's default parser."""

import itertools
import random
import re
from importlib import resources

import lark
import pytest
from lark.indenter import DedentError, PythonIndenter

from maskloop import ConstraintError, Lark, StructuralTag
from maskloop.grammar.compile import lowering
from maskloop.grammar.spec.constraint import resolve
from tests.support import masks

ARITHMETIC = r"""
?start: sum | NAME "=" sum -> assign
?sum: product | sum "+" product -> add | sum "-" product
?product: atom
    // A comment may stand between options.
    | product ("*" | "/") atom
?atom: NUMBER | "-" atom | NAME | "(" sum ")"
%import common.CNAME -> NAME
%import common (NUMBER, WS_INLINE)
%ignore WS_INLINE
"""
SQL = r"""
start: select ";"?
select: "SELECT"i [DISTINCT] list{column} "FROM"i table ["WHERE"i test] ["LIMIT"i INT]
list{item}: item ("," item)*
column: "*" | value ["AS"i NAME]
table: NAME [NAME] | "(" select ")" NAME
test: value OPERATOR value | test ("AND"i | "OR"i) test
value: NAME ("." NAME)? | SIGNED_NUMBER | STRING
DISTINCT.2: /distinct\b/i
NAME: /(?!(select|from|where)\b)[a-z_]\w*/i
OPERATOR: "=" | "<" | "<=" | "<>"
STRING: /'([^']|'')*'/
%import common (INT, SIGNED_NUMBER, WS, SQL_COMMENT, C_COMMENT)
%ignore WS
%ignore SQL_COMMENT
%ignore C_COMMENT
"""


def bundled(name):
    return (resources.files("lark") / "grammars" / f"{name}.lark").read_text()


def oracle(source, **options):
    parser = lark.Lark(source, **options or {"ambiguity": "forest"})

    def parses(text):
        try:
            parser.parse(text)
        except (lark.UnexpectedInput, DedentError):
            return False
        except RuntimeError as error:  # Where a text has ignored parts, the package can trip over its own parses of it.
            return "multiple start symbol items" in str(error)
        return True

    return parses


def texts(alphabet, most):
    """Every text of these pieces, shortest first."""
    ways = (way for size in itertools.count() for way in itertools.product(alphabet, repeat=size))
    return ["".join(way) for way in itertools.islice(ways, most)]


def mutants(text, rng):
    at, other = rng.randrange(len(text) + 1), rng.choice(text + " \n1a")
    return [text[:at] + text[at + 1 :], text[:at] + other + text[at:], text.replace(" ", "", 1), text[:at]]


def agree(grammar, parses, candidates, walks=10):
    """Gives the candidates that are valid."""
    rng = random.Random(0)
    walked = [text for _ in range(walks) if (text := masks.wander(grammar, rng, 30)) is not None]
    assert [text for text in walked if not parses(text)] == []
    candidates = [*candidates, *(each for text in walked for each in mutants(text, rng))]
    valid = [text for text in candidates if parses(text)]
    assert [text for text in candidates if grammar.admits(text)] == valid
    assert [text for text in valid[-walks:] if not masks.allows(grammar, text)] == []
    return valid


@pytest.mark.parametrize(
    ("source", "alphabet"),
    [
        ("start: ESCAPED_STRING+\n%import common.ESCAPED_STRING", '"\\\na'),
        ("start: /<.*?>/", "<>a\n"),
        ('start: /<.+?>/s ">"?', "<>\n"),
        ("start: A A\nA: /[ab]+/\n%ignore /[ ]/", "ab "),
        ('start: /a|ab/ "c" | /b(a|ab)?b/', "abc"),
        ('start: A "b"?\nA: "a" | "ab" | /a+c/', "abc"),
        ('start: A\nA: "c" /a|b/', "abc"),
        ('start: "a" "b"\n%ignore " "', "ab "),
        ('start: "a"*\n%ignore /#[^\\n]*/\n%ignore "\\n"', "a#\n"),
        ('start: "a" " " "b"\n%ignore / +/', "ab "),
        ('start: (a | b)+\na.2: A\nb.-1: B\nA.3: "ab"\nB: /a+/', "ab"),
        ('start: pair{"a", B} | twice{box, "c"}\npair{x, y}: x y+\nbox{x}: "b" x\ntwice{f, x}: f{f{x}}\nB: "b"', "abc"),
        ('start: (/a(?=bc)/ | /b(?!a)/ | "c")+', "abc"),
        ('start: (/(?<!ab)c/ | "a" | "b")+', "abc"),
        ('start: (/(?<=ab|ca)c/ | "a" | "b")+', "abc"),
        ('start: (/\\bab\\b/ | /\\Ba/ | "b" | "-")+', "ab-"),
        ('start: (/^a/ | /b$/ | /(?m:^c$)/ | "\\n")+', "abc\n"),
        ('start: "\\x41" /\\x42\\u00e9?/ | "\\\\" "\\"" | "\\d"', 'ABé\\"d'),
        ("start: /\\w\\d?/ | /\\s\\W/", "é٣a \u2003-"),
        ('start: "é"i /[ςk]/i?', "éÉΣς\u212a"),
        ("start: /a . # note\n b/xs | /(?a:\\w)c/", "ab\néc"),
        ('start: "a".."c"~2 ("δ".."λ")~0..2 X?\nX: "d"~2..3', "aθd"),
        ('?start: ["a" _b] c\n_b: "b" |\n!c: "c" -> see\n | "a"+', "abc"),
        ('start: A b\nA: "a"\nb: "a"\n%extend A: "ab"\n%extend b: "c"+\n', "abc"),
        ('start: INT DIGIT?\n%import common (INT, DIGIT)\n%override DIGIT: "a"', "1a"),
        ('start: INT\n%import common (INT, DIGIT)\n%extend DIGIT: "a"', "1ab"),
        ("start: string | N\n%import python.string\n%import python.DEC_NUMBER -> N", "'r01"),
        ("start: /([\"']).*?\\1/+", "'\"a"),
        ('start: /a++b?/ "a"? | /b{1,2}+b/', "ab"),
        ('start: /(|a)*b?c/ | /(a*)*?b/ | /c(a|b?)*/ "c"', "abc"),
        ('start: /[a ]{2,14}/ "b"\n%ignore / +/', ["a", " ", "b", "a" * 6]),
        ('start: "b" /a{2,3000}/ "b"\n%ignore " "', ["a", " ", "b", "a" * 1500]),
    ],
)
def test_a_grammar_has_the_texts_that_the_lark_package_parses(compile_, source, alphabet):
    assert agree(compile_(Lark(source)), oracle(source), texts(alphabet, 120 if "3000" in source else 400))


@pytest.mark.parametrize("name", re.findall(r"^([A-Z_]+) ?:", bundled("common").replace("_STRING_", "//"), re.M))
def test_each_common_terminal_is_the_packages_own(compile_, name):
    source = f"start: {name}\n%import common.{name}"
    samples = ["1", "-1", "1.", "+.5e3", "e1", "a", "F", "_a1", '"\\""', '"\n"', " \t", "\r", "\n", "\r\n\n"]
    samples += ["#a", "//a", "--a\n", "--", "/*a*/", "/*\n*/a*/"]
    assert agree(compile_(Lark(source)), oracle(source), samples, walks=4)


def random_regex(rng, depth):
    if not depth:
        return rng.choice(["a", "b", "a", "b", "[ab]", ".", " ", "[^a]"])
    a, b = random_regex(rng, depth - 1), random_regex(rng, rng.randrange(depth))
    count = rng.choice(["*", "+", "?", "{1,2}", "{2,}"]) + rng.choice(["", "", "?"])
    look = rng.choice([f"(?={b})", f"(?!{b})", "(?<=a)", "(?<!b)", "(?<!ab)", r"\b", "$"])
    return rng.choice([a + b, f"(?:{a}|{b})", f"(?:{a}){count}", f"{b}(?:{a}){count}", a + look, look + a, a])


def random_grammar(rng):
    def option():
        names = rng.choices(["A", "B", "C", "item", '"a"', '"ab"', '("b" | " ")', "whole"], k=rng.randint(1, 3))
        return " ".join(name + rng.choice(["", "", "", "?", "*", "+", "~1..2"]) for name in names)

    lines = [f"{rule}: {option()} | {option()}" for rule in ("whole", "item")] + ["start: whole"]
    lines += [f"{name}: /{random_regex(rng, rng.randint(1, 3))}/" for name in "ABC"]
    return "\n".join(lines + rng.choice([[], ['%ignore " "'], ["%ignore / +/"], ["%ignore C"]]))


@pytest.mark.parametrize("seed", range(40))
def test_random_grammars_have_the_texts_that_the_lark_package_parses(compile_, seed):
    rng, parses = random.Random(seed), None
    while parses is None:
        try:
            parses = oracle(source := random_grammar(rng))
        except lark.GrammarError:  # It has a terminal that can be empty.
            continue
    candidates = texts("ab ", 121) + ["".join(rng.choices("aab \n", k=rng.randint(2, 4))) for _ in range(20)]
    try:
        grammar = compile_(Lark(source))
    except ConstraintError as error:
        assert "matches nothing" in str(error)  # noqa: PT017
        assert not any(map(parses, candidates))
    else:
        agree(grammar, parses, candidates, walks=0)


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        (ARITHMETIC, [" x = -(1.5e3 + y) * 2 ", "1e1-e"], ["1 2", "x = ", "2x"]),
        (
            SQL,
            ["select a.b AS c, 'it''s' FROM t u WHERE a<=1and b<>-2 -- why\nLIMIT 3;", "/* a */SELECT*FROM tablé"],
            ["SELECT aFROM t", "SELECT from FROM t", "SELECT a -- FROM t", "SELECT a FROM t /* */ */"],
        ),
        (bundled("lark"), ['start: a "b"i /c/+ // d\n%import e.F -> G\n'], ["start a", 'a: "\n"']),
        (
            bundled("python") + '\nstart: file_input\n%override _INDENT: "{{"\n%override _DEDENT: "}}"',
            ["def f(é, *a):\n{{return [x**2 for x in a if x] # why\n}}", "x = 1if y else'''a\n'''\n"],
            ["x = aif b else c\n", "x = 'a\n'\n", "x = 012\n"],
        ),
    ],
    ids=["arithmetic", "SQL", "Lark", "Python"],
)
def test_real_languages_work(compile_, source, good, bad):
    rng = random.Random(0)
    changed = [each for text in good for each in mutants(text, rng)]
    valid = agree(compile_(Lark(source)), oracle(source), good + bad + changed, walks=3)
    assert [text for text in good + bad if text in valid] == good


def test_blocks_are_indented_as_the_packages_indenter_has_them(compile_):
    source = """
start: (tree | _NEWLINE)+
tree: /[ab]/ _NEWLINE [_INDENT tree+ _DEDENT]
_NEWLINE: /(\\n *)+/
%declare _INDENT _DEDENT
%ignore " "
"""
    grammar, parses = compile_(Lark(source)), oracle(source, parser="lalr", postlex=PythonIndenter())
    for size in range(1, 5):
        for levels in itertools.product(range(4), repeat=size):
            text = "b\n" + "".join("    " * level + "a \n" for level in levels)
            is_gradual = all(after <= before + 1 for before, after in itertools.pairwise([0, *levels]))
            assert grammar.admits(text) == is_gradual, text
            assert parses(text) or not is_gradual
    rng = random.Random(0)
    assert all(parses(text) for _ in range(30) if (text := masks.wander(grammar, rng, 60)))
    assert not grammar.admits("a\n    b\n  a\n")


def test_python_has_its_blocks(compile_):
    source = bundled("python") + "\nstart: file_input"
    grammar, parses = compile_(Lark(source)), oracle(source, parser="lalr", postlex=PythonIndenter())
    good = (
        "class A:\n    def f(x):\n        if x:  # why\n            return 1\n\n        else:\n            y = 2\nz\n"
    )
    bad = [good.replace("        else", "    else"), good.replace("    def", "def"), good.replace("z", "  z")]
    assert [parses(text) for text in [good, *bad]] == [True, False, False, False]
    assert [masks.allows(grammar, text) for text in [good, *bad]] == [True, False, False, False]


@pytest.mark.parametrize("head", ["start: /[a-z]+/? word+\nword", "start: /[a-z]+/? WORD+\nWORD"])
@pytest.mark.parametrize("flag", ["", "i"])
def test_a_long_list_of_strings_keeps_its_boundaries(compile_, head, flag):
    source = f'%ignore " "\n{head}: ' + " | ".join(f'"{letter}{n:02}"{flag}' for letter in "a-" for n in range(50))
    assert agree(compile_(Lark(source)), oracle(source), texts(["a01", "-49", "b", " ", "A02"], 160), walks=3)


def test_a_terminal_that_is_only_declared_matches_nothing_and_is_reported(compile_):
    output = Lark('start: "a" | "b" _INDENT\n%declare _INDENT')
    assert [text for text in texts("ab", 7) if compile_(output).admits(text)] == ["a"]
    assert "line 2, column 1: _INDENT is only declared" in lowering.lower(resolve(output).spec).warnings[0]


def test_lark_in_a_structural_tag_means_the_same(compile_):
    content = {"type": "grammar", "syntax": "lark", "grammar": 'start: /<.*?>/ %json {"type": "null"}'}
    grammar = compile_(StructuralTag({"format": {"type": "tag", "begin": "(", "content": content, "end": ")"}}))
    assert masks.allows(grammar, "(<a>null)")
    assert not masks.allows(grammar, "(<a><b>null)")


@pytest.mark.parametrize("statement", ["%import secret.WORD", "%import .secret.WORD", "%import .common (WORD)"])
def test_an_import_opens_no_file_of_the_callers_choosing(compile_, tmp_path, monkeypatch, statement):
    for name in ("secret", "common"):
        (tmp_path / f"{name}.lark").write_text('WORD: "a"')
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConstraintError, match=r"line 2, column 1: .* can't be imported, since no file is read"):
        compile_(Lark(f"start: WORD\n{statement}"))


CALLS = r"""
start: (sum | find)* tail
tail: TEXT
sum_head[lazy]: TEXT "<sum>"
sum: sum_head %json {"type": "integer"} ";"
find_head[suffix="<find>"]: TEXT
find: find_head /[a-z]+/ ";"
TEXT: /(\n|.)*/
"""


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ('start: "<a>" /(.|\\n)*/ "</a>"', ["<a></a>", "<a>x</a>y</a>"], ["<a>x"]),
        ('start: "+" /(.*)/ "\\n" my-rule{2,}\nmy-rule: "a"{,1} "b" ""', ["+\nbab", "+x\nbbb"], ["+\nb", "+\naabb"]),
        ("start: name /[a-z]+/\nname[lazy, capture]: /[a-z]+/ /[0-9]?/", ["ab", "abc"], ["a", "a1b"]),
        ('start: text "z"\ntext[lazy]: /.*/ "!!"', ["a!b!!z"], ["a!!!z", "a!!b!!z", "az"]),
        ('start: a "z"\na[stop=/!+|END/i]: /[a-y]*/', ["ab!z", "endz"], ["ab!!z", "end!z", "abz"]),
        ('start: a "z"\na[max_chars=3]: /[a-z]+/', ["az", "abcz"], ["abcdz"]),
        (CALLS, ["", "a <su", "a<sum>1;\n<find>x;b"], ["<sum>", "<sum>x;", "<find>1;<sum>1;"]),
        ('start: "[" %lark {\nstart: "a"+\n%ignore " "\n} "]" %lark { start: "b" }', ["[a a ]b"], ["[a] b"]),
        (
            'start: "<" S ">"\nS: %regex {"substring_chunks": ["ab", "c", "d"]}',
            ["<>", "<abc>", "<cd>"],
            ["<a>", "<abd>"],
        ),
        ('start: S\nS: "<" %regex {"substring_chars": "abc"} ">"', ["<>", "<bc>"], ["<ac>"]),
        ('%grammar_options {"allow_initial_skip": false}\nstart: "a"+\n%ignore " "', ["a a "], [" a"]),
        ('start: /\\p{Lu}+/ "\\ud83c\\udf32" %json {"type": "null"}\n%ignore " "', ["ÉA 🌲 null "], ["é🌲null"]),
    ],
)
def test_the_extensions_of_llguidance_work(compile_, source, good, bad):
    grammar = compile_(Lark(source))
    assert [text for text in good + bad if masks.allows(grammar, text)] == good


def accepts(grammar, tokens):
    matcher = grammar.matcher()
    return all(token in masks.open_tokens(matcher) and matcher.accept(token) for token in tokens) and matcher.complete


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ("start: <[256]> <[^97-98,256]> <[*]>", [b"\0cd"], [b"abcd", b"\0ad"]),
        ('start: call* tail\ncall: TEXT <[256]> "1"\ntail: TEXT\nTEXT: /.*/s', [b"ab", b"x\x001y"], [b"x\0y"]),
        ('start: text "."\ntext[max_tokens=2]: /[a-z.]+/', [b"a.", b"\0\0."], [b"abc."]),
        ('start: text "1"\ntext[max_tokens=2, suffix="<>"]: /.*/', [b"<>1", b"\0x<>1"], [b"xyz<>1", b"xy1"]),
    ],
)
def test_a_grammar_can_name_and_count_tokens(compile_, source, good, bad):
    """A zero stands for the token 256, which spells `ab`."""
    grammar = compile_(Lark(source))
    assert [each for each in good + bad if accepts(grammar, [byte or 256 for byte in each])] == good


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ('a: "a"', 'the rule "start" is not found'),
        ('start: "a"\nb: "a" c', "line 2, column 8: unknown name 'c'"),
        ('start: ("a"\nb: "b"', "line 2, column 2: expected a string, a regex, a name or a group"),
        ('start: "a"\nstart: "b"', "line 2, column 1: 'start' is defined twice"),
        ('start: "a"~3..2', "column 11: the count ~3..2 runs backwards"),
        ("start: /(a/", "column 8: /(a/ doesn't compile"),
        ('start: "\\x4"', "column 8: this has a faulty escape"),
        ('start: A\nA: "a" A', "line 2, column 8: A refers to itself"),
        ('start: A\nA: b\nb: "b"', "the terminal A can't use the rule 'b'"),
        ("start: A\nA: /(\\w+)=\\1/", "column 8: masks can't follow A, since it has a group that is referred back to"),
        ("start: /(?>a|ab)c/", "an atomic or possessive group"),
        ("start: /[ab]*a[ab]{20}c/", "too intricate for an automaton"),
        ('start: /a{3000}/ "a" | "b"', "column 8: /a{3000}/ has a count over 2,000"),
        ('start: /a{1,3000}/ ("a" | "b")', "has a count over 2,000"),
        ('start: /.+/ "!"', "column 8: the grammar matches nothing, since '!' can never follow /.+/"),
        ("start: A\n%declare A", "A is only declared"),
        ("start: /a(?!1)/ %json {}", "a lookaround or an anchor can't see into"),
        ("start: %json {} /\\ba/", "a lookaround or an anchor can't see into"),
        ('start: %json {} "x" /(?<!1x)a/', "a lookaround or an anchor can't see into"),
        ('start: f{"a"}\nf{x}: x | f{g{x}}\ng{x}: x x', "templates are used in over 10,000 ways"),
        ('start: f{"a", "b"}\nf{x}: x', "f takes 1 arguments, not 2"),
        ('start[eager]: "a"', "eager is not an attribute"),
        ('start[max_tokens=0]: "a"', "max_tokens must be a whole number from 1"),
        ("start: <|nothing|>", "column 8: <|nothing|> is not a token with text"),
        (
            "start: T0\n" + "".join(f"T{n}: T{n + 1} T{n + 1}\n" for n in range(40)) + 'T40: "a"',
            "written out, this passes",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_what_cant_be_honoured_is_refused_with_its_place_and_reason(compile_, source, reason):
    with pytest.raises(ConstraintError, match=re.escape(reason)):
        compile_(Lark(source))
