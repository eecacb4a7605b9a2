"""`maskloop.check`: what becomes of a constraint's rules, without generating."""

import functools
import os
import time
import weakref
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from maskloop import limits
from maskloop.errors import AnswerError, ArgumentError, ConstraintError, compile_fault
from maskloop.grammar.protocol import BYTES, GrammarSpec, Vocabulary, mask_allows
from maskloop.grammar.spec.constraint import Constraint, resolve
from maskloop.grammar.workers.client import RunawayError, WorkerClient
from maskloop.grammar.workers.messages import Admits, BuiltGrammar, Check, Explain, Verify, WorkerRequest
from maskloop.grammar.workers.pool import Pool
from maskloop.grammar.workers.remote import RemoteGrammar
from maskloop.types import Rule


class _Workers:
    """A vocabulary, and workers for it, which end when nothing refers to them any more."""

    def __init__(self, model: str | None) -> None:
        self.pool = Pool()
        weakref.finalize(self, self.pool.close)
        self.vocabulary: Vocabulary = BYTES
        self.encode_exact: Callable[[str], list[int] | None] | None = None
        if model is not None:
            from maskloop.engine.model.loading import load_tokenizer

            tokenizer = load_tokenizer(model)
            self.vocabulary, self.encode_exact = tokenizer.vocabulary, tokenizer.encode_exact
        self.pool.start(self.vocabulary)

    def call(self, spec: GrammarSpec, request: WorkerRequest, seconds: float) -> Any:
        with closing(WorkerClient(self.pool, spec, compiles=isinstance(request, Explain))) as client:
            return client.call(request, seconds)


@functools.lru_cache(2)
def _workers(model: str | None) -> _Workers:
    """Starting workers takes a second and a check takes milliseconds, so workers are kept for the next check."""
    return _Workers(model)


@dataclass(frozen=True, kw_only=True, eq=False)
class Report:
    """Each rule of the constraint is in `enforced`, or else it or a rule around it is in `checked_after`."""

    enforced: tuple[Rule, ...]
    """Masks keep the model from breaking these."""
    checked_after: tuple[Rule, ...]
    """The model can break these, and the request then ends in `AnswerError`."""
    warnings: tuple[str, ...]
    compile_seconds: float
    """The time from the constraint to its first mask."""

    if TYPE_CHECKING:
        # `check` sets these. They are not fields, so that `asdict` and `repr` show only the report's plain values.
        _constraint: ClassVar[Constraint]
        _grammar: ClassVar[RemoteGrammar]
        _workers: ClassVar[_Workers]

    def __deepcopy__(self, _: object) -> "Report":
        """A report never changes, and its workers can't be copied."""
        return self

    def allows(self, text: str) -> bool:
        """Whether the masks admit the text. With a model, it walks that tokenizer's masks token by token."""
        if not isinstance(text, str):
            raise ArgumentError(f"the text must be a str, not {type(text).__name__}; for a value, use json.dumps")
        if self._workers.encode_exact is None:
            return bool(self._ask(Admits(self._grammar.built, text), limits.MASK_SECONDS))
        tokens = self._workers.encode_exact(text)
        with closing(self._grammar.matcher()) as matcher:
            for token in tokens or ():
                if not mask_allows(matcher.mask(), token):
                    return False
                matcher.accept(token)
            return tokens is not None and matcher.complete

    def accepts(self, text: str) -> bool:
        """Whether the masks and the final check admit the text, so that it could be an answer that ends in `stop`."""
        if not self.allows(text):
            return False
        try:
            self._ask(Check(self._grammar.built, text), limits.CHECK_SECONDS)
            self._constraint.value(text)
        except AnswerError:
            return False
        return True

    def _ask(self, request: Admits | Check, seconds: float) -> Any:
        spec = self._constraint.spec
        try:
            return self._workers.call(spec, request, seconds)
        except RunawayError as error:
            fault = f"checking the text {error}; simplify the {spec.kind}"
            raise (AnswerError(fault) if isinstance(request, Check) else ConstraintError(fault)) from None


def check(constraint: object, model: str | os.PathLike[str] | None = None) -> Report:
    """Compile anything that `output` takes, as a request would. It blocks, and loads no weights.

    With a `model`, its tokenizer is downloaded if need be. Raises `ConstraintError` or `ModelError`.
    """
    if constraint is None:
        raise ConstraintError("None means free text, so there is nothing to check")
    if not isinstance(model, str | os.PathLike | None):
        raise ArgumentError(f"model must be a hub name or a folder, not {type(model).__name__}")
    resolved = resolve(constraint)
    workers, spec = _workers(None if model is None else os.fspath(model)), resolved.spec
    started = time.perf_counter()
    try:
        lowered = workers.call(spec, Explain(spec), limits.COMPILE_SECONDS)
    except RunawayError as error:
        raise compile_fault(spec.kind, error) from None
    grammar = RemoteGrammar(workers.pool, BuiltGrammar(spec, lowered.grammar, lowered.repairable))
    with closing(grammar.matcher()) as matcher:
        matcher.mask()
    seconds = time.perf_counter() - started
    slow = (f"it takes {seconds:.1f} s to give a first mask, and other new constraints wait for its compile",)
    report = Report(
        enforced=lowered.enforced,
        checked_after=lowered.checked_after,
        warnings=lowered.warnings + slow * (seconds > limits.SLOW_COMPILE_SECONDS),
        compile_seconds=seconds,
    )
    vars(report).update(_constraint=resolved, _grammar=grammar, _workers=workers)
    return report


def precheck(output: object, meanwhile: Callable[[], None] | None = None) -> None:
    """Finds a constraint's faults with no model, so that a typo isn't reported after a download. If that takes a
    worker, it calls `meanwhile` while the worker starts. Raises `ConstraintError`, or `UnavailableError` if there is no
    grammar engine."""
    spec = resolve(output).spec
    if spec.kind not in ("schema", "regex", "gbnf", "lark"):
        return
    with closing(Pool()) as pool, closing(WorkerClient(pool, spec, compiles=True)) as client:
        if meanwhile:
            meanwhile()
        pool.start(BYTES)
        try:
            client.call(Verify(spec), limits.COMPILE_SECONDS)
        except RunawayError as error:
            raise compile_fault(spec.kind, error) from None
