"""A contender in a process of its own, which is idle between its turns."""

import asyncio
import gc
import multiprocessing
import time
from functools import partial

from comparison.records import Turn, UnfairError

SETTLE_SECONDS = 0.02
"""Lets the last contender's threads stop spinning."""


class Process:
    def __init__(self, name, contender):
        """`contender` is called in the new process."""
        context = multiprocessing.get_context("spawn")
        self._name = name
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_main, args=(contender, theirs))
        self._process.start()
        theirs.close()
        self.pid, self.weight_bytes = self._reply()

    def prepare(self, primer, requests, clients):
        self._pipe.send(partial(_prepare, primer=primer, requests=requests, clients=clients))
        self._reply()

    def turn(self, requests, clients):
        time.sleep(SETTLE_SECONDS)
        self._pipe.send(partial(_turn, requests=requests, clients=clients))
        return self._reply()

    def close(self):
        self._pipe.close()
        self._process.join(10)
        self._process.kill()

    def _reply(self):
        try:
            reply = self._pipe.recv()
        except EOFError:
            raise SystemExit(f"the process of {self._name} ended") from None
        if isinstance(reply, UnfairError):
            raise reply
        return reply


def _main(contender, pipe):
    try:
        asyncio.run(_serve(contender, pipe))
    except UnfairError as error:
        pipe.send(error)
    except (EOFError, KeyboardInterrupt):
        pass


async def _serve(make, pipe):
    async with make() as contender:
        gc.freeze()  # As the daemon does.
        pipe.send((contender.pid, contender.weight_bytes))
        while True:
            job = await asyncio.to_thread(pipe.recv)
            pipe.send(await job(contender))


async def _prepare(contender, primer, requests, clients):
    await contender.prepare(primer, requests, clients)


async def _turn(contender, requests, clients):
    """Each client takes the next request as soon as it has its last answer."""
    waiting, answers = enumerate(requests), [None] * len(requests)

    async def client():
        for index, request in waiting:
            answers[index] = await contender.answer(request)

    before, started = contender.passes(), time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    seconds = time.perf_counter() - started
    return Turn(answers, seconds, None if before is None else contender.passes() - before)
