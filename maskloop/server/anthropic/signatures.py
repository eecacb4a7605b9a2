"""A thinking block's signature, which clients hand back unread.

Ours holds the thinking itself, so that the model gets it back even from a client that asked not to be shown it. It
proves nothing, and need not: a caller may put any thinking in its own conversation.
"""

import base64

_START = b"maskloop:"


def signature_of(thinking: str) -> str:
    return base64.b64encode(_START + thinking.encode()).decode()


def thinking_in(signature: str) -> str:
    """Another server's signature gives nothing."""
    try:
        data = base64.b64decode(signature)
        return data.removeprefix(_START).decode() if data.startswith(_START) else ""
    except ValueError:
        return ""
