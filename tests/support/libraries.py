"""Imports the whole of mlx-lm, which the tests use as an oracle, without letting it lower the limit on open files."""

import maskloop.engine.backends.mlx.prelude  # noqa: F401
from maskloop.process import open_files

with open_files.only_raised():
    import mlx_lm  # noqa: F401
