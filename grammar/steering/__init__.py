"""Changing an answer's course: to close it within its budget, and to repair a rule that masks can't see.

The model runs freely, and is sent back only when it has gone wrong. So an answer that was going to be right is the
same as with no steering, to the token.

    network     xgrammar's automata for a grammar's rules, with the least text that ends each
    parser      states along a text. xgrammar can't say how far its own are from an end, so we follow the grammar too
    spelling    how a vocabulary's tokens move between states, and the fewest that reach an end
    judge       the rules that are checked after, applied to each value as it ends
    bans        the texts that a repair forbids
    witness     an ending that passes the judge as well as the masks
    pilot       one answer's use of all these
"""
