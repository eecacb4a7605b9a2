"""The runtime and its blocking twin: opening and closing, and the calls that users make."""
