"""Connections and transactions, and the little that differs between SQLite and PostgreSQL."""

from __future__ import annotations

import sqlite3
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module, resources
from pathlib import Path
from typing import Any

import platformdirs
import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles

from loomtune.compiler.errors import RefusalError
from loomtune.migrations import HEAD
from loomtune.service.errors import ServiceError, StorageError

Row = sa.Row[*tuple[Any, ...]]

_BUSY_SECONDS = 30
_POSTGRES_ARGUMENTS = {"connect_timeout": 5, "keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 3}
# A process that freezes inside a transaction must not hold its locks for longer than a takeover may take.
_IDLE_TRANSACTION_LIMIT = "SET idle_in_transaction_session_timeout = '10s'"


class Now(sa.FunctionElement[float]):
    """The database's clock, in seconds since the epoch, so that the hosts' clocks need not agree."""

    type = sa.Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _now_on_sqlite(*_: object, **__: object) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(Now, "postgresql")
def _now_on_postgres(*_: object, **__: object) -> str:
    return "date_part('epoch', clock_timestamp())"


def database_url(setting: str | None) -> sa.URL:
    if setting is None:
        return sa.URL.create("sqlite", database=str(platformdirs.user_data_path("loomtune") / "tuning.db"))
    try:
        url = sa.make_url(setting)
    except (sa.exc.ArgumentError, ValueError):
        url = None
    if url and url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url and url.get_backend_name() == "sqlite" and url.database and url.database != ":memory:":
        return sa.URL.create("sqlite", database=str(Path(url.database).expanduser().absolute()))
    # The setting may hold a password, so it is not repeated.
    raise RefusalError("LOOMTUNE_DATABASE_URL must be sqlite:///PATH or postgresql://USER:PASSWORD@HOST/DATABASE")


def _prepare_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = "IMMEDIATE"
    connection.execute("PRAGMA foreign_keys = ON")
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            # Two processes that open a new file at once get this without the usual wait.
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _prepare_postgres(connection: Any, _: object) -> None:
    connection.execute(_IDLE_TRANSACTION_LIMIT)
    connection.commit()


class Database:
    """Opening one creates or upgrades its tables."""

    def __init__(self, setting: str | None) -> None:
        self.url = database_url(setting)
        self.is_sqlite = self.url.drivername == "sqlite"
        if self.is_sqlite:
            try:
                Path(str(self.url.database)).parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise StorageError(f"cannot make a folder for the database {self}: {error.strerror}") from None
            arguments = {"timeout": _BUSY_SECONDS}
        else:
            arguments = {name: value for name, value in _POSTGRES_ARGUMENTS.items() if name not in self.url.query}
        self.engine = sa.create_engine(
            self.url,
            connect_args=arguments,
            pool_size=8,
            max_overflow=16,
            pool_use_lifo=True,
            pool_pre_ping=not self.is_sqlite,
            hide_parameters=True,
        )
        sa.event.listen(self.engine, "connect", _prepare_sqlite if self.is_sqlite else _prepare_postgres)
        # Python's sqlite3 begins no transaction for a read. This spares PostgreSQL the same two round trips.
        self._reader = self.engine if self.is_sqlite else self.engine.execution_options(isolation_level="AUTOCOMMIT")
        self._migrate()

    def __str__(self) -> str:
        return self.url.set(drivername=self.url.get_backend_name(), query={}).render_as_string(hide_password=True)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turns a failure of the database itself, such as a lost connection or a full disk, into one sentence."""
        try:
            yield
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            if isinstance(error, sa.exc.IntegrityError | sa.exc.DataError):
                raise
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            hint = " (is the disk full?)" if "I/O error" in cause else ""
            raise StorageError(f"cannot use the database {self}: {cause}{hint}") from None

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        with self.explained(), self._reader.connect() as connection:
            yield connection

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """Reads that all see one moment, however long they take."""
        with self.explained(), self.engine.connect() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
            yield connection

    @contextmanager
    def write(self, lock: str | None = None) -> Iterator[sa.Connection]:
        """A transaction. Those that name the same lock run one after another, as all do on SQLite."""
        with self.explained(), self.engine.begin() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            elif lock:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(zlib.crc32(lock.encode()))))
            yield connection

    def close(self) -> None:
        self.engine.dispose()

    def _migrate(self) -> None:
        # Importing Alembic takes longer than most commands, so it is left alone when there is nothing to do.
        with self.read() as connection:
            if sa.inspect(connection).has_table("alembic_version") and (
                connection.scalar(sa.text("SELECT version_num FROM alembic_version")) == HEAD
            ):
                return
        from alembic import command, config, util

        configuration = config.Config()
        location = str(resources.files("loomtune.migrations"))
        configuration.set_main_option("script_location", location.replace("%", "%%"))
        with self.write(lock="migrations") as connection:
            configuration.attributes["connection"] = connection
            try:
                command.upgrade(configuration, "head")
            except util.CommandError as error:
                raise ServiceError(f"the database {self} is from a newer Loomtune, so upgrade: {error}") from None


def insert_new(connection: sa.Connection, table: sa.Table) -> Any:
    """An INSERT that passes over rows which are there already."""
    return import_module(f"sqlalchemy.dialects.{connection.dialect.name}").insert(table).on_conflict_do_nothing()
