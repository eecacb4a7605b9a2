"""Finds a constraint's faults with no model, so that a typo isn't reported after a download."""

from contextlib import closing

from maskloop import limits
from maskloop.errors import compile_fault
from maskloop.grammar.protocol import BYTES
from maskloop.grammar.spec.constraint import resolve
from maskloop.grammar.workers.client import RunawayError, WorkerClient
from maskloop.grammar.workers.messages import Verify
from maskloop.grammar.workers.pool import Pool


def precheck(output: object) -> None:
    """Raises `ConstraintError`, or `UnavailableError` if there is no grammar engine."""
    spec = resolve(output).spec
    if spec.kind not in ("schema", "regex", "gbnf", "lark"):
        return
    with closing(Pool()) as pool, closing(WorkerClient(pool, spec, compiles=True)) as client:
        pool.start(BYTES)
        try:
            client.call(Verify(spec), limits.COMPILE_SECONDS)
        except RunawayError as error:
            raise compile_fault(spec.kind, error) from None
