"""Every error that maskloop raises on purpose. Each is named for whose fault it is."""


class MaskloopError(Exception):
    """The base of maskloop's errors."""


class ConstraintError(MaskloopError):
    """The constraint is malformed, too large, too slow, or matches nothing."""


class ContextError(MaskloopError):
    """The prompt leaves no room for an answer, or the model can't have the context that was asked for."""


class BudgetError(MaskloopError):
    """The work can never fit in the memory budget, or an answer that must be whole can't fit in its tokens.

    In the second case, the message's count of tokens comes from a bounded search. It can be a little high, or too low
    where that search finds no answer that passes the final check, as for 150 distinct integers.
    """


class OverloadedError(MaskloopError):
    """Too many requests are open, too many constraints wait to compile, or the workers are out of memory.

    Try again later.
    """


class IncompleteError(MaskloopError):
    """A value was read from an answer that was cut off, or that has not ended."""


class AnswerError(MaskloopError):
    """The model finished, but its answer breaks a rule that masks don't enforce. `text` is that answer."""

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(message)
        self.text = text


class ModelError(MaskloopError):
    """The model can't be found, loaded or run."""


class UnavailableError(MaskloopError):
    """The runtime is closed or belongs to a parent process, its workers get no CPU, or a library can't be loaded.

    After `connect`, it may also be that the server can't be reached, refuses the key, or is not maskloop.
    """


class ArgumentError(MaskloopError, ValueError):
    """A prompt or an option has a bad value. Callers catch it by either base."""


class ModelTooLargeError(BudgetError, ModelError):
    """The model's weights leave no room to run it. Callers catch it by either base."""


class TooFewTokensError(BudgetError):
    """Even the shortest valid answer is longer than the request allows."""


class NoGrammarEngineError(UnavailableError):
    """xgrammar can't be loaded, so trying again won't help."""


class DeadlineError(MaskloopError, TimeoutError):
    """The request's `timeout` ran out. Callers catch it by either base."""


def fork_fault(what: str) -> UnavailableError:
    """The error for a forked child. `what` says what the parent had done, such as "the runtime was opened"."""
    return UnavailableError(
        f"{what} before this process was forked, and its threads stayed in the parent; share one runtime "
        'between threads, or start processes with multiprocessing.get_context("spawn") and load a model in each'
    )


def compile_fault(kind: str, what: object) -> ConstraintError:
    """The error for a compile that passed a limit. `what` says how, such as "took over 10 s"."""
    return ConstraintError(f"compiling the {kind} {what}; simplify it")


def timeout_fault(seconds: float) -> DeadlineError:
    return DeadlineError(f"the request did not end within its timeout of {seconds:g} s")


def request_fault(error: Exception) -> MaskloopError:
    """What a request's caller gets for an error that nobody foresaw."""
    fault = MaskloopError(f"the request failed unexpectedly: {type(error).__name__}: {error}")
    fault.__cause__ = error
    return fault


def step_fault(error: Exception) -> MaskloopError:
    """What a request's caller gets when `error` is raised in the model's step."""
    if isinstance(error, MaskloopError):
        return error
    fault = ModelError(f"the model's step failed: {type(error).__name__}: {error}")
    fault.__cause__ = error
    return fault
