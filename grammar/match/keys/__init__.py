"""An object's keys in any order, each at most once.

A grammar that knew which keys were used would need a rule for each set of them. So the grammar only counts keys
(`compile/schema/objects.py`), and would let one come twice. This package remembers them, with a parser that follows
the grammar rather than the text. It therefore serves every notation, and each branch of a union.

    listing        which objects may be in any order; it travels as a comment in the grammar's text
    keyed_parser   the parser, extended to keep the used keys of each open object
    recogniser     xgrammar's matcher, less the tokens that would need a key twice
"""
