"""An object's keys in any order, each at most once.

A grammar that knew which keys were used would need a rule for each set of them. So the grammar only counts
(`schema/unordered.py`), and would let a key come twice. This package remembers the keys.

    listing      the objects whose order is free, as comments that travel with the grammar's text
    network      the steering network, with a trie that knows its keys in place of each rule that chooses one
    parser       the steering parser, with the used keys in each open object's frame
    skimming     that parser for masks, which leaves the lengths of strings to xgrammar
    tokens       the few tokens that could reach a comma or a key
    recogniser   xgrammar's matcher, less the tokens that the parser can't go on from

The parser follows the grammar and not the text, so it serves every notation and each branch of a union.
"""
