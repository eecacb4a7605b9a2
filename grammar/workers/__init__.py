"""Callers' constraints run in worker processes: the compile, every mask, and the final check.

None of those can be interrupted, and any can crash or fill the memory. A process can be killed.

    the program ──▶ supervisor ── fork ──▶ worker, worker, ...
         └────────────── connections ───────────▲

The supervisor imports xgrammar and indexes each model's vocabulary once, so a new worker costs a fork, and can serve
any model. The program never imports xgrammar, and has two ways to reach a worker. `batching` carries a step's mask
requests, in one message to each worker, and never blocks. `client` makes blocking calls: compiles, checks, and any
request that has to be tried again because its worker died.

Each grammar in use has a worker, which is killed if it takes too much CPU time or memory. The program keeps only each
grammar's text and each row's tokens, so any worker can take over. Within a worker, a slow mask is left a thread of its
own while the other rows go on. Validating and tokenising stay in the program, and share the GIL with the model.
"""
