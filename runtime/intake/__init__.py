"""From a call's arguments to a request that the actors can run: options, messages, template and tokens."""
