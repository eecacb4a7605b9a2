"""Following one answer through its grammar.

xgrammar says which tokens may come next. `matcher` wraps it, and adds what the engine needs beside the mask:

    answers/          which JSON value a position is in, and what a finished answer's values are
    pooling           which forbidden tokens mean the same as an allowed one
    guessing          drafts of the next tokens, spelt by `merges` as a tokenizer would
    network, parser   our own parser over xgrammar's automata, which knows how far each state is from an end
    keys/             object keys in any order, each at most once
    quotes/           strings that must be pieces of the source
    checks            the final check of a finished answer
"""
