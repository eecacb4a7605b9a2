"""xgrammar's matcher, as the wrappers that narrow it see it."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Recogniser(Protocol):
    """The methods of xgrammar's `GrammarMatcher` that a `LocalMatcher` uses."""

    def accept_token(self, token: int, /) -> bool: ...

    def accept_string(self, text: bytes, /) -> bool: ...

    def rollback(self, count: int, /) -> None: ...

    def fill_next_token_bitmask(self, words: NDArray[np.int32], /) -> bool: ...

    def find_jump_forward_string(self) -> str: ...

    def is_completed(self) -> bool: ...

    def is_terminated(self) -> bool: ...
