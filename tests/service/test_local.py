"""The service inside a script."""

from installation import row_sum

from loomtune.service.backend import open_backend
from loomtune.service.models import JobRequest
from loomtune.service.settings import load_settings
from loomtune.service.store import recovery


def test_a_long_lived_script_does_not_keep_asking_after_ended_jobs(monkeypatch):
    asked, adopt = [], recovery.adopt
    monkeypatch.setattr(recovery, "adopt", lambda *args: (asked.append(args[-1]), adopt(*args)))
    with open_backend(load_settings(), tunes=True) as backend:
        for rows in (3, 4, 5):
            job = backend.submit(JobRequest(module=row_sum(rows), target="cpu", trials=1))
            assert backend.job(job.id, 60).status == "succeeded"
    assert {len(job_ids) for job_ids in asked} == {1}
