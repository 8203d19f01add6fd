"""A survey of several architectures at a time. Each job is a process with a vLLM of its own."""

import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import wait
from typing import Any

import psutil

from aria_tiny_lab.core.processes.capacity import GIB, free_memory, share_cores
from aria_tiny_lab.core.processes.host import end_session
from aria_tiny_lab.core.processes.ranks import Host, Ranks
from aria_tiny_lab.core.processes.rendezvous import Rendezvous
from aria_tiny_lab.core.progress import progress
from aria_tiny_lab.tool.check.run import engine_for
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.survey.architectures import Architecture
from aria_tiny_lab.tool.survey.results import Results, Row
from aria_tiny_lab.tool.survey.survey import PRELOAD, survey_row
from aria_tiny_lab.vllm_engine.engine import VllmEngine

_JOB_BYTES = 4 * GIB
_ARCHITECTURES_PER_JOB = 8  # fewer would not repay its import of vLLM


def default_jobs(engine: VllmEngine, settings: Settings, architectures: int) -> int:
    ranks = settings.tp * settings.pp
    if engine.device(ranks) != "cpu":
        return 1
    return max(1, min(share_cores(ranks), free_memory() // _JOB_BYTES, architectures // _ARCHITECTURES_PER_JOB))


class _Job:
    def __init__(self, rank: int, rendezvous: Rendezvous, settings: Settings, timeout: float) -> None:
        self.engine, self.settings, self.timeout = engine_for(settings, PRELOAD), settings, timeout

    def row(self, architecture: Architecture) -> Row:
        return survey_row(self.engine, self.settings, architecture, self.timeout)

    def finish(self) -> None:
        self.engine.__exit__()


def _end_all_under(host: Host) -> None:
    """A job's vLLM has a session of its own, which the job's host does not end."""
    sessions = {host.process.pid: None}
    with suppress(psutil.Error):
        for process in psutil.Process(host.process.pid).children(recursive=True):
            with suppress(OSError):
                sessions[os.getsid(process.pid)] = None
    for session in sessions:
        end_session(session)


@contextmanager
def _running(host: Host, settings: Settings, timeout: float) -> Iterator[Ranks]:
    with host.ranks(1, _Job, settings, timeout) as job:
        try:
            yield job
            job.call("finish")
        except BaseException:
            _end_all_under(host)
            raise


def _rows_side_by_side(
    settings: Settings, architectures: Sequence[Architecture], timeout: float, jobs: int
) -> Generator[Row, None, None]:
    """In the order in which they finish. Closing it ends the jobs."""
    waiting = list(architectures)
    busy: dict[Any, Ranks] = {}  # by its connection
    with ExitStack() as stack:
        hosts = [stack.enter_context(Host([__name__])) for _ in range(min(jobs, len(waiting)))]
        idle = [stack.enter_context(_running(host, settings, timeout)) for host in hosts]
        while waiting or busy:
            while idle and waiting:
                job = idle.pop()
                job.ask("row", waiting.pop(0))
                busy[job.host.connection] = job
            idle.append(busy.pop(wait(busy)[0]))
            yield idle[-1].answers()[0]


def run_survey(
    engine: VllmEngine,
    settings: Settings,
    architectures: Sequence[Architecture],
    results: Results,
    timeout: float,
    jobs: int = 1,
) -> None:
    """Each row is saved as it comes. `timeout` is for one architecture, in seconds."""
    if jobs == 1:
        rows = (survey_row(engine, settings, architecture, timeout) for architecture in architectures)
    else:
        rows = _rows_side_by_side(settings, architectures, timeout, jobs)
    with closing(rows):
        bar = progress(rows, "survey", total=len(architectures), unit="architecture")
        for row in bar:
            results.add(row)
            bar.set_postfix_str(f"{row['architecture']}: {row['verdict']}")
