"""Living in somebody else's process: threads, the GIL, forks and open files."""
