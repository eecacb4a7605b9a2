"""Going back and choosing again: where masks bend a value, a rule is broken, or the answer meets its limit.

The model runs freely, and is sent back only when it has gone wrong.

Beside the model, since these read its logits:

    inquiry         how they ask for passes and masks, and the revision that they end in
    watcher         sees where the masks turn the model, by way of `whole_values` and `free_strings`
    search, value   the tree of one value's prefixes, and the likeliest value in it
    respelling      legal spellings of what the model is saying, by way of `numerals` and `escaping`
    findings        what was overruled, what the model wanted, and the scores of a choice's options

In a worker, since these follow the grammar:

    network         xgrammar's automata for a grammar's rules, with the least text that ends each
    parser          states along a text. xgrammar can't say how far its own are from an end
    spelling        how a vocabulary's tokens move between states, and the fewest that reach an end
    judge           the rules that are checked after, applied to each value as it ends
    bans            the texts that a repair forbids
    holding         the text that a stream keeps back for a repair
    witness         an ending that passes the judge as well as the masks
    pilot           one answer's use of all these
"""
