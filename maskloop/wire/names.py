"""How model names are compared, by the daemon and by a client that looks for one in the daemon's list."""


def plain(name: str) -> str:
    """Ollama's names ignore case, and have a default tag."""
    return name.lower().removesuffix(":latest")
