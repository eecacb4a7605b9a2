"""What the operator chooses. docs/serving.md says what each one does."""

from dataclasses import dataclass, field

from maskloop import limits


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str | None = None
    revision: str | None = None
    adapter: str | None = None
    memory: str | None = None
    context: int | None = None
    aliases: tuple[str, ...] = ()
    host: str = "127.0.0.1"
    port: int = 11435
    allow_hosts: tuple[str, ...] = ()
    allow_origins: tuple[str, ...] = ()
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    max_body: int = limits.BODY_BYTES
    max_requests: int = limits.OPEN_REQUESTS
    timeout: float | None = None
    grace: float = limits.GRACE_SECONDS
    log_level: str = "info"
