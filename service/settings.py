"""Settings, read from LOOMTUNE_* environment variables."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from loomtune.compiler.errors import RefusalError


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="LOOMTUNE_", env_ignore_empty=True)

    database_url: str | None = Field(default=None, repr=False)
    server: str | None = None
    token: str | None = Field(default=None, repr=False)

    # For a server on loopback behind a proxy. On any other address tokens are always required.
    require_tokens: bool = False
    # Names that the Host header may hold besides loopback's, where tokens are not required.
    allowed_hosts: Annotated[list[str], NoDecode] = []

    max_body_bytes: PositiveInt = 4 * 2**20
    max_memory_bytes: PositiveInt = 32 * 2**30
    max_seconds: PositiveFloat = 3600
    max_trials: PositiveInt = 100_000
    max_queue_length: PositiveInt = 10_000
    max_parse_seconds: PositiveFloat = 60
    max_parse_bytes: PositiveInt = 4 * 2**30

    # A worker that has been silent for this long counts as dead.
    worker_timeout_seconds: float = Field(default=10, ge=1, le=3600)
    # How long a worker that is told to stop may go on with its search before it hands it back.
    drain_seconds: float = Field(default=5, ge=0, le=86400)

    @field_validator("allowed_hosts", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        return value.replace(",", " ").lower().split() if isinstance(value, str) else value


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as invalid:
        first = invalid.errors()[0]
        raise RefusalError(f"LOOMTUNE_{str(first['loc'][0]).upper()}: {first['msg']}") from None
