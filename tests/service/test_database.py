import gzip
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib import resources

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from installation import free_port, row_sum

from loomtune.compiler.errors import RefusalError
from loomtune.migrations import HEAD
from loomtune.service import logs
from loomtune.service.core import Service
from loomtune.service.errors import ServiceError, StorageError
from loomtune.service.models import BestRequest, JobRequest
from loomtune.service.settings import Settings
from loomtune.service.store import transfer
from loomtune.service.store.database import Database
from loomtune.service.store.schema import metadata


def constraints(connection):
    """What Alembic's comparison leaves out: checks, and the conditions of partial indexes."""
    inspector, where = sa.inspect(connection), f"{connection.dialect.name}_where"
    checks = {
        each["name"]: each["sqltext"] for name in metadata.tables for each in inspector.get_check_constraints(name)
    }
    indexes = [index for name in metadata.tables for index in inspector.get_indexes(name)]
    return checks | {index["name"]: str(index.get("dialect_options", {}).get(where)) for index in indexes}


def test_migrations_give_the_declared_schema(database_url):
    assert ScriptDirectory(str(resources.files("loomtune.migrations"))).get_current_head() == HEAD
    with closing(Database(database_url)) as database, database.write() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
        migrated = constraints(connection)
        metadata.drop_all(connection)
        metadata.create_all(connection)
        assert migrated == constraints(connection)


def test_many_may_open_a_new_database_at_once(database_url):
    with ThreadPoolExecutor(4) as pool:
        for database in list(pool.map(Database, [database_url] * 4)):
            with closing(database), database.read() as connection:
                assert connection.scalars(sa.text("SELECT version_num FROM alembic_version")).all() == [HEAD]


def test_a_newer_releases_database_is_left_alone(database_url):
    with closing(Database(database_url)) as database, database.write() as connection:
        connection.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(ServiceError, match="from a newer Loomtune"):
        Database(database_url)


def test_an_unusable_database_is_explained_without_its_password(tmp_path):
    (tmp_path / "text.db").write_text("not a database " * 100)
    with pytest.raises(StorageError, match="file is not a database"):
        Database(f"sqlite:///{tmp_path}/text.db")
    for url in (f"postgresql://me:hunter2@127.0.0.1:{free_port()}/db", "mysql://me:hunter2@127.0.0.1/db", "hunter2"):
        with pytest.raises((StorageError, RefusalError)) as caught:
            Database(url)
        assert "hunter2" not in str(caught.value)


def test_logs_hide_secrets():
    message = f"postgresql://me:hunter2@db/x?password=hunter2 said no to loom_{'hunter2' * 6}"
    line = logs.Formatter(as_json=True).format(logging.makeLogRecord({"msg": message, "detail": message}))
    assert "hunter2" not in line
    assert "said no to" in line


def test_a_full_disk_refuses_the_job_and_keeps_the_rest(tmp_path):
    url = f"sqlite:///{tmp_path}/full.db"
    with closing(Service(Settings(database_url=url))) as service:
        accepted = [service.submit(JobRequest(module=row_sum(), target="cpu")).id]
        # SQLite answers a file that may not grow just as it answers a full disk.
        sa.event.listen(service.database.engine, "checkout", lambda raw, *_: raw.execute("PRAGMA max_page_count = 1"))
        with pytest.raises(StorageError, match="disk is full"):
            for rows in range(9, 500):
                accepted.append(service.submit(JobRequest(module=row_sum(rows), target="cpu")).id)
    with closing(Service(Settings(database_url=url))) as service, service.database.read() as connection:
        assert connection.exec_driver_sql("PRAGMA integrity_check").scalar() == "ok"
        assert [job.id for job in service.jobs(limit=500).items] == accepted[::-1]


def test_export_and_import_carry_everything_finished(service, start_worker, tmp_path):
    worker, file = start_worker(), tmp_path / "tuning.gz"
    job = service.job(service.submit(JobRequest(module=row_sum())).id, wait=60)
    worker.stop()
    service.submit(JobRequest(module=row_sum(9), target="cpu"))
    counts = transfer.export_database(service.database, file)
    assert (counts["jobs"], counts["trials"]) == (1, 4)

    # There and back, which with PostgreSQL crosses between the two kinds both ways.
    with closing(Service(Settings(database_url=f"sqlite:///{tmp_path}/other.db"))) as other:
        (tmp_path / "cut.gz").write_bytes(gzip.compress(gzip.decompress(file.read_bytes())[:-20]))
        with pytest.raises(RefusalError, match="cannot import"):
            transfer.import_database(other.database, tmp_path / "cut.gz")
        assert other.workloads().items == []
        assert transfer.import_database(other.database, file) == counts
        assert set(transfer.import_database(other.database, file).values()) == {0}
        transfer.export_database(other.database, file)
    trials = service.trials(job.id)
    with service.database.write() as connection:
        for table in reversed(metadata.sorted_tables):
            connection.execute(table.delete())
    assert transfer.import_database(service.database, file) == counts
    assert (service.job(job.id), service.trials(job.id)) == (job, trials)
    assert service.best(BestRequest(module=row_sum())) == job.tasks[0].best
