"""Whether a regex or a grammar is only a list of its answers, as `yes|no|not sure` is."""

from maskloop.grammar.steering.parser import State

SOURCE_BYTES = 8192
"""A longer source isn't examined, since each of its bytes may cost a few states."""

_STATES_A_BYTE = 4


def is_list(start: State, source_bytes: int) -> bool:
    """It is if its answers, with their shared starts counted once, are about as short as its source."""
    pending, left = [start], _STATES_A_BYTE * source_bytes
    for state in pending:  # Breadth first, since each byte of a long text costs more in an ambiguous grammar.
        left -= len(state.next_bytes)
        if left < 0 or state.named:
            return False
        pending += map(state.after, state.next_bytes)
    return True
