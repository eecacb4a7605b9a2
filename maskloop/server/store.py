"""The responses that a later request may refer to."""


class ResponseStore:
    """One daemon has one, for all of its models."""
