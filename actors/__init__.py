"""The four actors and their messages. They know the engine and the compiler only by protocols. Start at `request`."""
