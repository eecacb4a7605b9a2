"""Quotes: strings that must be pieces of a request's source.

xgrammar sees an ordinary string, so one compile serves every source. Our own parser follows the same grammar, with each
quote's rule replaced by an automaton of the source's pieces. So closing, repair and unions all know of the source.

    source       where a quote may start and end, and the source as a JSON string spells it
    trie         the vocabulary's tokens that fit at each place in the source
    pieces       the pieces that one kind of quote may be, given its length and its pattern
    network      the grammar with those pieces in it; a node is made only when an answer reaches it
    recogniser   xgrammar's matcher, less the tokens that would leave the source
    grammar      what one compiled grammar keeps for its sources, and the parser and recogniser for each answer
    spans        where a finished answer's values are in the source
"""
