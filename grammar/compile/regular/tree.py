"""The syntax tree that regexes, numbers and GBNF share. Nodes are equal only to themselves."""

from collections.abc import Iterator
from dataclasses import dataclass

from maskloop.grammar.compile.regular import charsets
from maskloop.grammar.compile.rules import Run


@dataclass(frozen=True, eq=False, slots=True)
class Chars:
    charset: charsets.Charset


@dataclass(frozen=True, eq=False, slots=True)
class Concat:
    items: tuple["Tree", ...]


@dataclass(frozen=True, eq=False, slots=True)
class Either:
    items: tuple["Tree", ...]


@dataclass(frozen=True, eq=False, slots=True)
class Repeat:
    item: "Tree"
    low: int = 0
    high: int | None = None
    lazy: bool = False
    """Whether the fewest turns are tried first, which matters only where a match may end before the text does."""

    def counted(self, done: int) -> int:
        """The count after one more turn. With no upper limit it stops at `low`, so that states stay finite."""
        return done + 1 if self.high is not None else min(done + 1, self.low)


@dataclass(frozen=True, eq=False, slots=True)
class Ahead:
    """Tests whether the text from here on starts with `item`."""

    item: "Tree"
    holds: bool


@dataclass(frozen=True, eq=False, slots=True)
class Behind:
    """Tests whether the text so far ends with a character of each set in turn. Only Lark's have several sets."""

    run: tuple[charsets.Charset, ...]
    holds: bool


@dataclass(frozen=True, eq=False, slots=True)
class Symbols:
    """Symbols of a grammar. No automaton can be made of a tree that has them."""

    run: Run


Tree = Chars | Concat | Either | Repeat | Ahead | Behind | Symbols

QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

EMPTY = Concat(())
ANYTHING = Repeat(Chars(charsets.ALL))
START = Behind((charsets.ALL,), holds=False)
END = Ahead(Chars(charsets.ALL), holds=False)


def concat(*items: Tree) -> Tree:
    return items[0] if len(items) == 1 else Concat(items)


def either(*items: Tree) -> Tree:
    return items[0] if len(items) == 1 else Either(items)


def one_of(characters: str) -> Chars:
    return Chars(charsets.of(characters))


def optional(*items: Tree) -> Repeat:
    return Repeat(concat(*items), 0, 1)


def padded(tree: Tree, padding: Tree) -> Tree:
    """Drops the anchors at the tree's ends, and puts `padding` at each end that has none."""
    return _padded(_padded(tree, START, padding), END, padding)


def asserts(tree: Tree) -> bool:
    """Whether the tree has an anchor or a lookaround."""
    return any(isinstance(part, Ahead | Behind) for part in walk(tree))


def source_of(tree: Tree) -> str:
    match tree:
        case Chars(charset):
            return charsets.written(charset)
        case Concat(items):
            return "".join(map(source_of, items))
        case Either(items):
            return f"(?:{'|'.join(map(source_of, items)) if items else '(?!)'})"
        case Repeat(item, low, high):
            return f"(?:{source_of(item)}){{{low},{'' if high is None else high}}}"
        case Ahead(item, holds):
            return f"(?{'!='[holds]}{source_of(item)})"
        case Behind((charset,), holds):
            return f"(?<{'!='[holds]}{charsets.written(charset)})"
    raise TypeError("a grammar's symbols have no regex")


def flattened(tree: Tree) -> list[Tree]:
    return [leaf for item in tree.items for leaf in flattened(item)] if isinstance(tree, Concat) else [tree]


def walk(tree: Tree) -> Iterator[Tree]:
    yield tree
    if isinstance(tree, Repeat | Ahead):
        yield from walk(tree.item)
    elif isinstance(tree, Concat | Either):
        for item in tree.items:
            yield from walk(item)


def _padded(tree: Tree, anchor: Tree, padding: Tree) -> Tree:
    """At the anchor's end of each alternative, drops the anchor if it is there, and else adds `padding`."""
    step = 1 if anchor is START else -1
    edge, *others = flattened(tree)[::step] or [EMPTY]
    if edge is anchor:
        edge = EMPTY
    elif isinstance(edge, Either) and any(anchor in flattened(item) for item in edge.items):
        edge = Either(tuple(_padded(item, anchor, padding) for item in edge.items))
    else:
        edge = concat(*[padding, edge][::step])
    return concat(*[edge, *others][::step])
