"""The runtime and its blocking twin: wiring, start and stop, and the calls that users make."""
