"""What the operator chooses, by a flag or by its MASKLOOP_ variable. docs/serving.md says what each setting does."""

import math
import os
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, ValidationError, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from maskloop import limits
from maskloop.errors import ArgumentError
from maskloop.server import HOST, LOG_LEVEL, PORT, durations
from maskloop.sizing.units import parse_bytes
from maskloop.types import BackendName

_PLURALS = {"aliases": "alias", "allow_hosts": "allow_host", "allow_origins": "allow_origin"}
_KEY, _KEYS = "MASKLOOP_API_KEY", "MASKLOOP_API_KEYS"
_HOST_NAME = r"[\w.:\[\]-]+"


def _variable(name: str) -> str:
    return f"MASKLOOP_{_PLURALS.get(name, name).upper()}"


def _split(given: str | list[str]) -> list[str]:
    """A variable takes commas, and so does each use of a flag that may be repeated."""
    parts = (given if isinstance(given, str) else ",".join(given)).split(",")
    return [part.strip() for part in parts if part.strip()]


_Names = Annotated[tuple[str, ...], BeforeValidator(_split)]
_Seconds = Annotated[float, BeforeValidator(durations.parse_keep_alive)]
_Key = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Host = Annotated[str, Field(pattern=rf"^(\*|{_HOST_NAME})$")]
_Origin = Annotated[str, Field(pattern=rf"^(\*|null|[\w+.-]+://(\*|{_HOST_NAME}/?))$")]
_Hosts = Annotated[tuple[_Host, ...], BeforeValidator(_split)]
_Origins = Annotated[tuple[_Origin, ...], BeforeValidator(_split)]
_Keys = Annotated[tuple[_Key, ...], BeforeValidator(lambda keys: keys.split(",") if isinstance(keys, str) else keys)]
_Size = Annotated[int, BeforeValidator(partial(parse_bytes, least=1))]
_Level = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)]


class ModelSettings(BaseModel):
    """One `--model`, with the flags that belong to it."""

    model_config = ConfigDict(frozen=True)

    model: str | None = None
    revision: str | None = None
    adapter: str | None = None
    context: int | None = None
    quantize: int | None = None
    aliases: _Names = ()


class Settings(BaseSettings):
    """A field's description completes "... must be" in its error. `model_construct()` gives the defaults alone."""

    model_config = SettingsConfigDict(
        alias_generator=_variable, case_sensitive=True, enable_decoding=False, validate_default=False, frozen=True
    )

    model: str | None = None
    revision: str | None = None
    adapter: str | None = None
    memory: str | None = None
    context: int | None = None
    backend: BackendName | None = Field(default=None, description="mlx or cpu")
    quantize: int | None = Field(default=None, ge=4, le=8, multiple_of=4, description="8 or 4")
    aliases: _Names = ()
    named: tuple[ModelSettings, ...] = ()
    """Each `--model`, if there are several. `models` puts them together with the fields above."""
    keep_alive: _Seconds | None = Field(default=None, description=durations.EXPECTED)
    host: str = HOST
    port: int = Field(default=PORT, ge=0, le=65535, description="a number from 0 to 65535")
    allow_hosts: _Hosts = Field(default=(), description="a host's name or address, or *")
    allow_origins: _Origins = Field(default=(), description="like https://app.example:8443, chrome-extension://* or *")
    # A key may hold a comma, and a part of one must never pass for a key. So a list has a variable of its own.
    api_key: _Key | None = Field(default=None, repr=False)
    api_keys: _Keys = Field(default=(), repr=False)
    max_body: _Size = Field(default=limits.BODY_BYTES, description="a size, such as 16MiB")
    max_requests: int = Field(
        default=limits.OPEN_REQUESTS, ge=1, le=limits.REQUESTS, description=f"a number from 1 to {limits.REQUESTS}"
    )
    timeout: float | None = Field(default=None, gt=0, description="a number of seconds above 0")
    grace: float = Field(default=limits.GRACE_SECONDS, ge=0, allow_inf_nan=False, description="a number of seconds")
    log_level: _Level = Field(default=LOG_LEVEL, description="one of debug, info, warning, error")

    @classmethod
    def read(cls, flags: dict[str, Any]) -> Self:
        """A flag wins over its variable. Raises `ArgumentError`, which names the one that is wrong."""
        flags = _with_first_model(flags)
        fields = {_variable(name): field for name, field in cls.model_fields.items()}
        given = {_variable(name): value for name, value in flags.items() if value is not None}
        given = {variable: value for variable, value in given.items() if variable in fields}
        if _KEY in given:
            given |= {_KEY: None, _KEYS: given[_KEY]}
        # The runtime reads MASKLOOP_CONTEXT itself, as a cap for any model, so it must not act as the flag here.
        given.setdefault(_variable("context"), None)
        try:
            return cls(**given)
        except ValidationError as errors:
            error = errors.errors()[0]
        source = variable = str(error["loc"][0])
        if variable in (_KEY, _KEYS):  # An empty key is most likely a secret that failed to arrive.
            source = "--api-key" if variable in given else f"a key in {_KEYS}" if variable == _KEYS else _KEY
            raise ArgumentError(f"{source} is empty; give a key, or leave it out to serve without one")
        if variable in given:
            source = variable.replace("MASKLOOP_", "--").replace("_", "-").lower()
        raise ArgumentError(f"{source} must be {fields[variable].description}, not {error['input']!r:.60}")

    @property
    def models(self) -> list[ModelSettings]:
        """`context` and `quantize` are for every model that has none of its own. The rest belong to the first."""
        shared = self.model_dump(include={"context", "quantize"})
        first = self.model_dump(include={"revision", "adapter", "aliases"})
        named = self.named or [ModelSettings(model=name) for name in _listed(self.model)]
        return [
            ModelSettings(**shared | (first if index == 0 else {}) | each.model_dump(exclude_defaults=True))
            for index, each in enumerate(named)
        ]

    @property
    def idle_seconds(self) -> float:
        """How long an idle model stays loaded, unless a request says otherwise."""
        if self.keep_alive is not None:
            return self.keep_alive
        return limits.KEEP_ALIVE_SECONDS if len(self.models) > 1 else math.inf

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.api_key, *self.api_keys) if self.api_key else self.api_keys

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A blank value stands for the default, unless it is a key."""
        stripped = {name: value.strip() if isinstance(value, str) else value for name, value in given.items()}
        return {name: value for name, value in stripped.items() if value != "" or name in (_KEY, _KEYS)}


def _with_first_model(flags: dict[str, Any]) -> dict[str, Any]:
    """`flags["named"]` has each `--model` and the flags after it. This moves the first one's among those before it, so
    that they win over their variables. With one model, the order of flags therefore doesn't matter."""
    named = [{name: value for name, value in each.items() if value != ""} for each in flags.get("named") or ()]
    if not named:
        return flags | {"named": ()}
    first, *rest = named if len(named) == 1 else [part for each in named for part in _parted(each)]
    if rest and not all(each.get("model", "").strip() for each in named):
        raise ArgumentError("one --model is empty; give a Hugging Face name or a folder")
    own = {name: first.pop(name) for name in ("model", "context", "quantize") if rest and name in first}
    aliases = [*(flags.get("alias") or ()), *first.pop("alias", ())] or None
    others = [each | {"aliases": each.get("alias", ())} for each in rest]
    return flags | first | {"alias": aliases, "named": [own, *others] if rest else ()}


def _parted(own: dict[str, Any]) -> list[dict[str, Any]]:
    """The flags of each model in one `--model`. They are shared as in `Settings.models`."""
    first, *rest = _listed(own.get("model", ""))
    shared = {name: own[name] for name in ("context", "quantize") if name in own}
    return [own | {"model": first or ""}, *(shared | {"model": name} for name in rest)]


def _listed(models: str | None) -> list[str | None]:
    """Commas part models, unless they are in a folder's name. `Path` would raise for a name that is too long."""
    if models is None or "," not in models or os.path.isdir(os.path.expanduser(models)):  # noqa: PTH111, PTH112
        return [models]
    return [*_split(models)] or [None]
