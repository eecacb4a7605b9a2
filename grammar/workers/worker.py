"""A worker process. Each job has a thread, so rows with one grammar share the masks that any of them warms."""

import socket
import threading
from collections import OrderedDict
from contextlib import suppress

from maskloop import limits
from maskloop.errors import ConstraintError, MaskloopError, OverloadedError
from maskloop.grammar.compile import lowering
from maskloop.grammar.compile.compiler import Compiler, LoadedGrammar
from maskloop.grammar.compile.rules import Lowered
from maskloop.grammar.match.matcher import Matcher
from maskloop.grammar.protocol import GrammarSpec, MaskReply, Position, Review
from maskloop.grammar.workers.messages import (
    Admits,
    Build,
    Check,
    Explain,
    Interim,
    Recipe,
    Request,
    Shortest,
    Verify,
    Walk,
    receive,
    send,
)
from maskloop.grammar.workers.sockets import End


def work(supervisor: socket.socket, compiler: Compiler) -> None:
    """Serve the lines that the supervisor sends, until it has gone."""
    threading.stack_size(limits.WORKER_STACK_BYTES)
    grammars = _Grammars(compiler)
    while lines := socket.recv_fds(supervisor, 1, 1)[1]:
        threading.Thread(target=_Job(grammars).serve, args=[End(fileno=lines[0])], daemon=True).start()


class _Grammars:
    """The grammars that were used last, with the masks that they have filled."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._recent: OrderedDict[GrammarSpec, LoadedGrammar] = OrderedDict()
        self._lock = threading.Lock()

    def build(self, spec: GrammarSpec) -> tuple[Recipe, Lowered]:
        """The trial: what is returned has compiled once."""
        lowered = self._compiler.build(spec)
        self.load(recipe := Recipe(spec, lowered.grammar, lowered.repairable))
        return recipe, lowered

    def load(self, recipe: Recipe) -> LoadedGrammar:
        with self._lock:
            grammar = self._recent.pop(recipe.spec, None) or self._compiler.load(
                recipe.spec, recipe.grammar, repairable=recipe.repairable
            )
            self._recent[recipe.spec] = grammar
            if len(self._recent) > limits.WORKER_GRAMMARS:
                self._recent.popitem(last=False)
            return grammar


class _Job:
    def __init__(self, grammars: _Grammars) -> None:
        self._grammars = grammars
        self._matcher: Matcher
        self._text = b""

    def serve(self, line: socket.socket) -> None:
        with line, line.makefile("rb") as source, suppress(EOFError, ConnectionError):
            while True:
                request = receive(source)
                try:
                    reply = self._answer(request, line)
                except MaskloopError as error:
                    reply = error
                except MemoryError:
                    reply = OverloadedError("a grammar worker ran out of memory; try later")
                except Exception as error:
                    reply = ConstraintError(f"the constraint can't be used: {type(error).__name__}: {error!s:.500}")
                send(line, reply)

    def _answer(self, request: Request, line: socket.socket) -> object:
        match request:
            case Verify(spec):
                lowering.vet(spec)
                return None
            case Build(spec):
                return self._grammars.build(spec)[0]
            case Explain(spec):
                return self._grammars.build(spec)[1]
            case Admits(recipe, text):
                return self._grammars.load(recipe).admits(text)
            case Check(recipe, text):
                return self._grammars.load(recipe).check(text)
            case Shortest(recipe, room):
                return self._grammars.load(recipe).shortest(room)
            case Walk():
                return self._walk(request, line)

    def _walk(self, walk: Walk, line: socket.socket) -> Position | MaskReply | Review:
        if walk.start:
            self._matcher = self._grammars.load(walk.start.recipe).matcher(walk.start.stop_ids)
            if walk.start.steering:
                self._matcher.follow(*walk.start.steering)
        matcher = self._matcher
        matcher.rollback(len(matcher.tokens) - walk.keep)
        for token in walk.tokens:
            if not matcher.accept(token):
                raise ConstraintError(f"the grammar rejects token {token}, which its own mask allowed")
        if walk.query:
            return matcher.review(walk.query)
        if walk.cut is not None:
            return Position(None, matcher.complete_without(walk.cut))
        first = matcher.position()
        if walk.plan is None:
            return first
        send(line, Interim(first))
        self._text = self._text[: walk.known] + walk.plan.text
        return matcher.ahead(walk.plan._replace(text=self._text), first)
