"""A function as a tool: a record of its parameters, and its docstring's words. The function itself is never called."""

import functools
import inspect
import sys
import types
from collections.abc import Mapping
from typing import Annotated, Any, NotRequired, Required, Unpack, get_args, get_origin

import docstring_parser
import typing_extensions
from pydantic.fields import FieldInfo

from maskloop.errors import ConstraintError
from maskloop.grammar.spec.pytypes import pydantic_internals, records

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # An annotation that the model never sees, such as the result's, need not be defined.
    _signature = functools.partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    _signature = inspect.signature


def is_function(given: object) -> bool:
    """Classes and forms such as `list[int]` can be called too, but they count as types."""
    is_form = get_origin(given) is not None or type(given).__module__ in ("typing", "typing_extensions")
    return callable(given) and not isinstance(given, type) and not is_form


def name(function: Any) -> str:
    if hasattr(function, "__name__"):
        return str(function.__name__)
    return name(function.func) if isinstance(function, functools.partial) else type(function).__name__


def description(function: Any) -> str:
    return (_docstring(function).description or "").strip()


def parameters(function: Any) -> Any:
    """Restates the function's parameters as a `TypedDict`. Raises `ConstraintError`."""
    listed = _open_parameters(function)
    entries = _docstring(function).params
    said = {each.strip(" *\\"): entry.description for entry in entries for each in entry.arg_name.split(",")}
    fields: dict[str, Any] = {}
    settings: dict[str, Any] = {"closed": True}
    for each in listed:
        kind = _annotation(function, each)
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            fields[each.name] = _field(kind, each.default, said.get(each.name))
        elif each.annotation is each.empty:
            continue  # Nothing says what bare *args and **kwargs take, and the function works without them.
        elif each.kind is each.VAR_POSITIONAL:
            items: Any = list
            fields[each.name] = _field(_unpacked(kind) or items[kind], (), said.get(each.name))
        elif keywords := _unpacked(kind):
            fields |= _keyword_fields(keywords, said)
        else:
            settings = {"extra_items": kind}
    return records.record(name(function), fields, **settings)


def _open_parameters(function: Any) -> list[inspect.Parameter]:
    """The parameters that the model fills in. It can neither see nor change those that a partial has bound."""
    try:
        listed = list(_signature(function).parameters.values())
    except (ValueError, TypeError) as error:
        problem = f"its signature can't be read ({error}); wrap it in a function with annotations"
        raise ConstraintError(problem) from None
    untyped = [each for each in listed if each.annotation is each.empty]
    if listed and listed[0] in untyped and listed[0].name in ("self", "cls"):
        raise ConstraintError(f"it still needs its {listed[0].name!r}; offer the method of an instance")
    if untyped == listed and [each.kind.name for each in listed] == ["VAR_POSITIONAL", "VAR_KEYWORD"]:
        raise ConstraintError("it names no parameters; if it is a decorator's wrapper, give that functools.wraps")
    bound = {key for layer in _layers(function) if isinstance(layer, functools.partial) for key in layer.keywords}
    return [each for each in listed if each.name not in bound]


def _keyword_fields(keywords: Any, said: Mapping[str, str | None]) -> dict[str, Any]:
    """The fields that `**kwargs: Unpack[keywords]` stands for."""
    fields = {}
    for key, hint in typing_extensions.get_type_hints(keywords, include_extras=True).items():
        # A TypedDict doesn't know which keys are required if its annotations were strings.
        mark: object = get_origin(hint)
        kind = get_args(hint)[0] if mark in (Required, NotRequired) else hint
        required = mark is Required or (mark is not NotRequired and key in keywords.__required_keys__)
        fields[key] = _field(kind, inspect.Parameter.empty if required else ..., said.get(key))
    return fields


def _field(kind: Any, default: object, said: str | None) -> Any:
    if isinstance(default, FieldInfo):
        return records.field(Annotated[kind, default], required=default.is_required(), default=..., description=said)
    for note in get_args(kind)[1:] if get_origin(kind) is Annotated else ():
        if isinstance(note, str | typing_extensions.Doc):
            said = note if isinstance(note, str) else note.documentation
    return records.field(kind, required=default is inspect.Parameter.empty, default=default, description=said)


def _unpacked(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) in (Unpack, typing_extensions.Unpack) else None


def _layers(function: Any) -> list[Any]:
    """The callable, and each one that it stands for, down to the one that declares the parameters."""
    if isinstance(function, functools.partial):
        return [function, *_layers(function.func)]
    if inspect.ismethod(function):
        return [function, *_layers(function.__func__)]
    if hasattr(function, "__wrapped__"):
        return [function, *_layers(function.__wrapped__)]
    if inspect.isroutine(function):
        return [function]
    return [function, *_layers(getattr(function, "__init__" if isinstance(function, type) else "__call__"))]


def _docstring(function: Any) -> docstring_parser.Docstring:
    """Parses a docstring in any common style. A partial's describes partials, so it counts only if it was set."""
    layers = [each for each in _layers(function) if not isinstance(each, functools.partial) or "__doc__" in vars(each)]
    own = layers[0]
    is_object = not (hasattr(own, "__name__") or isinstance(own, functools.partial))
    if is_object and inspect.isfunction(layers[-1]) and layers[-1].__doc__:
        own = layers[-1]  # An object's `__call__` says more of its parameters than its class does.
    text = inspect.cleandoc(own.__doc__ or "") if isinstance(own, type) else inspect.getdoc(own)
    # The parser strips the margin again, which would flatten a section that starts on the first line.
    return docstring_parser.parse("\n" + (text or ""))


def _annotation(function: Any, parameter: inspect.Parameter) -> Any:
    """Evaluates a parameter's annotation, among the names that the function's own body or class can see."""
    if parameter.annotation is parameter.empty:
        return Any
    layers = _layers(function)
    declared = layers[-1]
    near: dict[str, Any] = {}
    for owner in (each.__self__ for each in layers if inspect.ismethod(each)):
        for cls in reversed((owner if isinstance(owner, type) else type(owner)).__mro__):
            near |= {cls.__name__: cls} | {key: value for key, value in vars(cls).items() if isinstance(value, type)}
    near |= {each.__name__: each for each in getattr(declared, "__type_params__", ())}
    holder = types.SimpleNamespace(__annotations__={parameter.name: parameter.annotation})
    far = getattr(declared, "__globals__", {})
    try:
        return typing_extensions.get_type_hints(holder, far, near, include_extras=True)[parameter.name]
    except NameError as error:
        problem = pydantic_internals.undefined(error.name)
        raise ConstraintError(pydantic_internals.located(parameter.name, problem)) from None
    except Exception as error:
        raise ConstraintError(f"the annotation of {parameter.name!r} can't be evaluated: {error}") from error
