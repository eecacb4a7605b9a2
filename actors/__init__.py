"""The actors, their messages and the scheduler. No MLX and no xgrammar: see `maskloop.actors.protocol`."""
