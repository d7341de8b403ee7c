"""Servers and workers as the processes that an operator starts."""

import os
import signal
import time
from contextlib import closing

import httpx
import pytest
from installation import Installation, module_of, row_sum, until

from loomtune.compiler.errors import RefusalError
from loomtune.service.api.children import Children
from loomtune.service.core import Service
from loomtune.service.models import JobRequest
from loomtune.service.settings import Settings
from loomtune.service.store import tokens


def test_a_server_beyond_loopback_needs_tokens_and_logs_none(service, migrated_url):
    secret = tokens.create(service.database, tokens.Grant(name="me", scopes=["read"]))
    with Installation(migrated_url) as installation:
        server = installation.start("serve", "--no-worker", "--host", "0.0.0.0", "--port", 0)
        with httpx.Client(base_url=server.url.replace("0.0.0.0", "127.0.0.1"), trust_env=False) as http:
            bearing = {"authorization": f"Bearer {secret}"}
            answers = [
                http.get(f"/v1/jobs?token={secret}"),
                http.get("/v1/jobs", headers=bearing),
                http.post("/v1/jobs", headers=bearing, content=secret),
                http.get(f"/{secret}"),
            ]
        assert [answer.status_code for answer in answers] == [401, 200, 403, 404]
        server.stop()
        assert (server.process.returncode, server.logged("request")["status"]) == (0, 401)
        assert secret[5:] not in server.log.read_text()


def test_functions_spread_over_workers_which_drain_on_sigterm(service, migrated_url):
    with Installation(migrated_url, drain_seconds=0.2) as installation:
        nodes = [installation.start("worker", "--target", "cpu", *options) for options in ([], ["--all"])]
        ids = [node.logged("worker started")["worker"] for node in nodes]
        module = module_of(row_sum(name="f"), row_sum(9, name="g"))
        job_id = service.submit(JobRequest(module=module, seconds=600)).id

        def tasks():
            return service.job(job_id).tasks

        until(lambda: {task.worker for task in tasks()} == set(ids) and any(task.trials for task in tasks()))
        # They share this machine's processor, so one waits for its turn.
        assert sorted(bool(task.trials) for task in tasks()) == [False, True]
        for node in nodes:
            node.process.terminate()
        assert [node.process.wait(60) for node in nodes] == [0, 0]
    assert [worker.status for worker in service.workers().items] == ["stopped"] * 2
    assert [task.status for task in tasks()] == ["queued"] * 2
    assert any(task.best for task in tasks())


def test_a_node_starts_a_dead_worker_again():
    with Installation() as installation, closing(Service(Settings(database_url=installation.database_url))) as service:
        installation.start("worker", "--target", "cpu", "--all")
        [first] = until(lambda: service.workers().items)
        os.kill(first.pid, signal.SIGKILL)
        assert until(lambda: service.workers().items[:-1])[0].pid != first.pid


def test_reading_a_module_is_limited_in_time_and_memory():
    with closing(Children(Settings(max_parse_bytes=2**30))) as children:
        with pytest.raises(RefusalError, match="LOOMTUNE_MAX_PARSE_BYTES"):
            children.compute(bytearray, 2**31)
        assert children.compute(len, "still there") == 11
    with (
        closing(Children(Settings(max_parse_seconds=0.05))) as children,
        pytest.raises(RefusalError, match="LOOMTUNE_MAX_PARSE_SECONDS"),
    ):
        children.compute(time.sleep, 60)
