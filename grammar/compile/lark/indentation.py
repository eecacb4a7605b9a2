"""Blocks by indentation, for a grammar that declares `_INDENT` and `_DEDENT`, as Python's does.

The lark package leaves those two to its `Indenter`, which measures the line that each newline terminal ends on. Any
width at any depth is not context-free, so a block is always four spaces deeper than its parent, down to a limit. Each
rule that can hold a newline is written once for each depth, and a newline then says by how many levels the next line
differs. `_INDENT` and `_DEDENT` take no text, and each settles one of those levels.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate

from maskloop import limits
from maskloop.grammar.compile.lark.definitions import Definitions
from maskloop.grammar.compile.lark.lexemes import Lexeme
from maskloop.grammar.compile.regular.tree import EMPTY
from maskloop.grammar.compile.rules import Finished, Rules, Run, Symbol

INDENT, DEDENT = "_INDENT", "_DEDENT"
_NEWLINES = ("_NEWLINE", "_NL")
_WIDTH = 4


def newline(definitions: Definitions) -> str | None:
    """The name of the terminal that ends a line, if the grammar has blocks by indentation."""
    known = definitions.by_name
    if all(name in known and known[name].body is None for name in (INDENT, DEDENT)):
        return next((name for name in _NEWLINES if name in known and known[name].body), None)
    return None


def by_depth(grammar: Finished, line_end: Lexeme, terminal: Callable[[Lexeme], str]) -> Finished:
    """`grammar` has the three terminals under their own names. `terminal` gives a new lexeme its symbol."""
    rules, deepest, lined = Rules(), limits.LARK_INDENTS, _users(grammar, {line_end.name, INDENT, DEDENT})

    def shift(before: int, after: int) -> str:
        return terminal(replace(line_end, tree=EMPTY, shift=(before, after)))

    lines = [terminal(replace(line_end, column=_WIDTH * level)) for level in range(deepest + 1)]
    changes = {levels: shift(0, levels) for levels in range(-deepest, 2)}
    indent = shift(1, 0)
    dedent = rules.rule(*((shift(-levels, 1 - levels),) for levels in range(1, deepest + 1)))

    def symbol(old: Symbol, depth: int) -> Symbol:
        if old == line_end.name:
            return rules.rule(*((line, changes[level - depth]) for level, line in enumerate(lines[: depth + 2])))
        if isinstance(old, str):
            return indent if old == INDENT else dedent if old == DEDENT else old
        depth = depth if old in lined else 0
        rule = rules.later((old, depth), lambda: body(old, depth))
        return rules.budgeted(grammar.budgets[old], (rule,)) if old in grammar.budgets else rule

    def body(rule: int, outer: int) -> Iterator[Run]:
        for run in grammar.bodies[rule]:
            depths = list(accumulate(({INDENT: 1, DEDENT: -1}.get(str(each), 0) for each in run), initial=outer))
            if min(depths) < outer or depths[-1] != outer:
                line_end.place.refuse(f"each {INDENT} needs its {DEDENT} later in the same option of a rule")
            if max(depths) <= deepest:
                yield tuple(map(symbol, run, depths))

    return rules.finish(rules.rule((symbol(grammar.root, 0),)))


def _users(grammar: Finished, terminals: set[Symbol]) -> set[Symbol]:
    """The terminals, and the rules that lead to any of them."""
    direct = defaultdict(set)
    for rule, body in grammar.bodies.items():
        for used in (each for run in body for each in run):
            direct[used].add(rule)
    found, pending = set(terminals), list(terminals)
    while pending:
        pending += (fresh := direct[pending.pop()] - found)
        found |= fresh
    return found
