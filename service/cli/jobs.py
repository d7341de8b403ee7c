"""`jobs`, `workloads` and `workers`: looking at the fleet."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Annotated, Literal, TypeVar

import typer

from loomtune.service.cli import display
from loomtune.service.cli.options import AsJson, note
from loomtune.service.cli.tuning import watch_job

if TYPE_CHECKING:
    from loomtune.service.backend import Backend
    from loomtune.service.models import Page

commands = typer.Typer()
jobs = typer.Typer(help="List, show, watch and cancel jobs.", no_args_is_help=True)
commands.add_typer(jobs, name="jobs")

JobId = Annotated[str, typer.Argument(metavar="JOB")]
Limit = Annotated[int, typer.Option(min=1, max=1000)]
After = Annotated[str | None, typer.Option(help="The cursor of the previous page.")]
_Item = TypeVar("_Item")


def _backend() -> AbstractContextManager[Backend]:
    from loomtune.service.backend import open_backend

    return open_backend()


def _every(fetch: Callable[[str | None], Page[_Item]]) -> list[_Item]:
    items = (page := fetch(None)).items
    while page.has_more:
        items.extend((page := fetch(page.cursor)).items)
    return items


def _note_more(page: Page[_Item]) -> None:
    if page.has_more:
        note(f"There are more: --after {page.cursor}")


@jobs.command("list")
def list_jobs(
    status: Annotated[Literal["queued", "running", "succeeded", "failed", "cancelled"] | None, typer.Option()] = None,
    limit: Limit = 20,
    after: After = None,
    as_json: AsJson = False,
) -> None:
    """List jobs, newest first."""
    with _backend() as backend:
        page = backend.jobs(status, after, limit)
    if as_json:
        return display.print_json(page)
    rows = []
    for job in page.items:
        first, *others = job.tasks
        functions = first.function + (f" and {len(others)} more" if others else "")
        best = display.duration(first.best.latency_us) if first.best and not others else ""
        created = f"{job.created_at.astimezone():%Y-%m-%d %H:%M}"
        rows.append((job.id, job.status, job.target, functions, sum(task.trials for task in job.tasks), best, created))
    display.print_table(["job", "status", "target", "functions", "trials", "best", "created"], rows)
    _note_more(page)


@jobs.command()
def show(job_id: JobId, as_json: AsJson = False) -> None:
    """Print a job as it is now."""
    with _backend() as backend:
        job = backend.job(job_id)
    if as_json:
        return display.print_json(job)
    display.print_job(job)
    display.print_remarks([*job.notices, *(f"{task.function}: {task.reason}" for task in job.tasks if task.reason)])


@jobs.command()
def watch(job_id: JobId, as_json: AsJson = False) -> None:
    """Follow a job to its end. Ctrl-C leaves it running."""
    with _backend() as backend:
        watch_job(backend, backend.job(job_id), as_json)


@jobs.command()
def trials(job_id: JobId, as_json: AsJson = False) -> None:
    """List a job's trials, with the reasons of those that failed."""
    with _backend() as backend:
        items = _every(lambda after: backend.trials(job_id, after))
    if as_json:
        return display.print_json(items)
    rows = []
    for trial in items:
        choices = [f"{each['rule']} {display.assignments(each['knobs'])}" for each in trial.candidate]
        result = display.duration(trial.latency_us) if trial.latency_us else trial.reason
        function = f"{trial.function} {display.assignments(trial.sizes)}"
        rows.append((function, trial.number, trial.status, result, "; ".join(choices)))
    display.print_table(["function", "trial", "status", "result", "candidate"], rows)


@jobs.command()
def cancel(job_id: JobId, as_json: AsJson = False) -> None:
    """Stop a job. Its trials so far are kept."""
    with _backend() as backend:
        job = backend.cancel(job_id)
    display.print_json(job) if as_json else print(f"{job.id}: {job.status}")


@commands.command()
def workloads(limit: Limit = 50, after: After = None, as_json: AsJson = False) -> None:
    """List the functions in the database, newest first, with their best times."""
    with _backend() as backend:
        page = backend.workloads(after, limit)
    if as_json:
        return display.print_json(page)
    rows = []
    for each in page.items:
        times = [f"{display.duration(one.latency_us)} for {one.target} on {one.device}" for one in each.records]
        rows.append((each.key, each.name, "; ".join(times)))
    display.print_table(["workload", "function", "best"], rows)
    _note_more(page)


@commands.command()
def workers(as_json: AsJson = False) -> None:
    """List the workers, newest first."""
    with _backend() as backend:
        items = _every(backend.workers)
    if as_json:
        return display.print_json(items)
    rows = [
        (each.id, each.status, each.target, each.device, each.host, each.pid, f"{each.seen_at.astimezone():%b %d %X}")
        for each in items
    ]
    display.print_table(["worker", "status", "target", "device", "host", "pid", "last seen"], rows)
