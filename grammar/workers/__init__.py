"""Callers' constraints run in worker processes: the compile, every mask, and the final check.

None of those can be interrupted, and any can crash or fill the memory. A process can be killed.

    the program ──▶ supervisor ── fork ──▶ worker, worker, ...
         └──────────── one line for each job ──────▲

`pool` and `remote` run in the program, and never import xgrammar. The supervisor imports it once, so a new
worker costs a fork. Each job has two sockets: its *line* to a worker, and its *leash* to the supervisor.
"""
