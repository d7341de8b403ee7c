"""Fills the database's disk while jobs run, prints what users are told, then makes room and checks that all is well.

FOLDER must be a small file system of its own, such as one from `mount -t tmpfs -o size=96m tmpfs FOLDER`.
"""

from __future__ import annotations

import argparse
import json
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx
import sqlalchemy as sa
from installation import Installation, postgres, row_sum, until

from loomtune.service.store.database import Database
from loomtune.service.store.schema import searches, trials

_LARGEST_DISK = 2**28


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--database", choices=["postgresql", "sqlite"], default="postgresql")
    options = parser.parse_args()
    if shutil.disk_usage(options.folder).total > _LARGEST_DISK:
        sys.exit(f"{options.folder} is on a large file system, which this will not fill.")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.folder)))
        server = stack.enter_context(postgres(options.folder)) if options.database == "postgresql" else None
        installation = stack.enter_context(Installation(server.url if server else f"sqlite:///{folder}/tuning.db"))
        api = installation.start("serve", "--port", 0, "--target", "cpu")
        api.logged("worker started")
        http = stack.enter_context(httpx.Client(base_url=f"{api.url}/v1", timeout=90, trust_env=False))
        accepted = [http.post("jobs?trials=12", content=row_sum(64, 512)).json()["id"]]
        until(lambda: http.get(f"jobs/{accepted[0]}").json()["tasks"][0]["trials"])

        with suppress(OSError), (folder / "ballast").open("wb", buffering=0) as ballast:
            while True:
                ballast.write(bytes(4096))
        while (response := http.post("jobs?trials=1", content=row_sum(8 + len(accepted)))).is_success:
            accepted.append(response.json()["id"])
        print(json.dumps({"database": options.database, "accepted": len(accepted), "then": response.json()}))
        assert response.status_code == 503
        # Long enough for the worker to fail as well, and to be taken for dead.
        time.sleep(12)
        (folder / "ballast").unlink()
        if server and not server.is_running():
            server.start()

        for job_id in accepted:
            until(lambda each=job_id: http.get(f"jobs/{each}?wait=10").json()["status"] == "succeeded")
        with closing(Database(installation.database_url)) as database, database.read() as connection:
            stored = connection.scalar(sa.select(sa.func.count()).select_from(trials))
            assert stored == connection.scalar(sa.select(sa.func.sum(searches.c.trial_count)))
            assert server or connection.exec_driver_sql("PRAGMA integrity_check").scalar() == "ok"
        print(json.dumps({"database": options.database, "succeeded": len(accepted), "trials": stored}))


if __name__ == "__main__":
    main()
