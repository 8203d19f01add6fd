"""Execute the chapters that have no cached result, several at once, into the cache that Jupyter Book reads.

One chapter alone leaves cores idle: while it imports, draws, or waits for its ranks.
"""

import os
import re
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import nbformat
from forked_hosts import host_forker
from forked_kernels import forking_from, kernel_host
from jupyter_cache import get_cache
from jupyter_cache.base import CacheBundleIn
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError
from traitlets.config import Config

from aria_tiny_lab.core.processes.ranks import FEWER_PAGE_FAULTS, Host
from aria_tiny_lab.core.program import OBJECTS_BETWEEN_COLLECTIONS

_COLLECT_SELDOM = f"--IPKernelApp.exec_lines=__import__('gc').set_threshold({OBJECTS_BETWEEN_COLLECTIONS})"
_GIB_EACH, _MOST = 5, 4
_RESULT = re.compile("<figure|lab-choices")


def affordable_jobs() -> int:
    """One where chapters would compete for a GPU, or may load a checkpoint of any size."""
    from aria_tiny_lab.core.devices import gpu_count
    from aria_tiny_lab.core.processes.capacity import GIB, free_memory, share_cores

    if gpu_count() or os.environ.get("ARIA_LAB_ARIA") or os.environ.get("ARIA_LAB_MIXTRAL"):
        return 1
    return max(1, min(share_cores(1), free_memory() // (_GIB_EACH * GIB), _MOST))


def _kernel_environment(jobs: int) -> dict[str, str]:
    """Each kernel gets a share of the cores: thread pools that share one spend their time waiting for each other."""
    from aria_tiny_lab.core.processes.capacity import share_cores

    share = {"OMP_NUM_THREADS": str(share_cores(jobs)), "GOMP_SPINCOUNT": "3000"} if jobs > 1 else {}
    return share | FEWER_PAGE_FAULTS | dict(os.environ) | {"ARIA_LAB_STRICT": "1"}  # a failed claim stops the build


def on_sockets_in(folder: str) -> Config:
    """A kernel's TCP ports are picked before it binds them, and another chapter's ranks can take one in between."""
    return Config({"KernelManager": {"transport": "ipc", "ip": f"{folder}/kernel"}})


class _Forks(NamedTuple):
    idle_hosts: SimpleQueue[Host]  # to fork kernels from. There is one for each job
    forker: str  # the address from which the kernels get their engines' hosts


class _Chapter:
    def __init__(self, path: Path, stopping: threading.Event) -> None:
        self.path, self.stopping, self.notebook = path, stopping, nbformat.read(path, 4)
        self.client = NotebookClient(
            self.notebook,
            record_timing=False,
            resources={"metadata": {"path": path.parent}},
            extra_arguments=["--log-level=ERROR", "--HistoryManager.enabled=False", _COLLECT_SELDOM],
            on_cell_execute=self._go_on,
            on_cell_executed=self._note_result,
            startup_timeout=300,
        )
        self.started = 0.0
        self.first_result: float | None = None  # seconds until a reader sees a figure or a table

    def waiting_minutes(self) -> int:
        """As the chapter's opening tells its reader."""
        found = re.search(r"about (\d+)[\s>]+of[\s>]+them[\s>]+waiting", self.notebook.cells[0].source)
        return int(found[1]) if found else 0

    def _go_on(self, **_: object) -> None:
        if self.stopping.is_set():
            raise InterruptedError

    def _note_result(self, cell: nbformat.NotebookNode, **_: object) -> None:
        pages = (output.get("data", {}).get("text/html", "") for output in cell.outputs)
        if self.first_result is None and any(map(_RESULT.search, pages)):
            self.first_result = time.monotonic() - self.started

    def run(self, env: dict[str, str], forks: _Forks | None) -> float:
        self._go_on()
        self.started = time.monotonic()
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))  # a socket's path must be short
            self.client.update_config(on_sockets_in(folder))
            if forks:
                host = forks.idle_hosts.get()
                stack.callback(forks.idle_hosts.put, host)
                stack.enter_context(forking_from(host, self.client.create_kernel_manager(), env, forks.forker))
            self.client.execute(env=env)
        return time.monotonic() - self.started

    def interrupt(self) -> None:
        """As Ctrl-C in a notebook does, so that the running cell cleans up after itself."""
        with suppress(AttributeError, ProcessLookupError):  # it has no kernel yet, or none any more
            self.client.km.provisioner.process.send_signal(signal.SIGINT)


@contextmanager
def _forks_for(jobs: int, env: dict[str, str]) -> Iterator[_Forks | None]:
    """With a GPU nothing is forked, and every process starts in the usual way."""
    from aria_tiny_lab.core.devices import gpu_count

    if gpu_count():
        yield None
        return
    hosts: SimpleQueue[Host] = SimpleQueue()
    with ExitStack() as stack:
        for _ in range(jobs):
            hosts.put(stack.enter_context(kernel_host(env)))
        yield _Forks(hosts, stack.enter_context(host_forker(env)))


def without_results(paths: list[Path], cache_folder: Path) -> list[Path]:
    cache, missing = get_cache(cache_folder), []
    for path in paths:
        try:
            cache.match_cache_notebook(nbformat.read(path, 4))
        except KeyError:
            missing.append(path)
    return missing


def run_chapters(paths: list[Path], cache_folder: Path, jobs: int | None = None) -> None:
    """The first failure stops the rest. Whatever finished before it stays cached."""
    cache, stopping = get_cache(cache_folder), threading.Event()
    stale = [_Chapter(path, stopping) for path in without_results(paths, cache_folder)]
    if not stale:
        return
    stale.sort(key=_Chapter.waiting_minutes, reverse=True)  # a long one must not be left to run alone at the end
    jobs = min(jobs or affordable_jobs(), len(stale))
    env = _kernel_environment(jobs)
    print(f"Running {len(stale)} of {len(paths)} chapters, {jobs} at a time.", flush=True)
    with _forks_for(jobs, env) as forks, ThreadPoolExecutor(jobs) as pool:
        runs = {pool.submit(chapter.run, env, forks): chapter for chapter in stale}
        try:
            for count, run in enumerate(as_completed(runs), 1):
                chapter, seconds = runs[run], run.result()
                bundle = CacheBundleIn(chapter.notebook, str(chapter.path), data={"execution_seconds": seconds})
                cache.cache_notebook_bundle(bundle, check_validity=False, overwrite=True)
                first = f", first figure or table at {chapter.first_result:.0f} s" if chapter.first_result else ""
                print(f"[{count}/{len(stale)}] {chapter.path.stem}: {seconds:.0f} s{first}", flush=True)
        except CellExecutionError as error:
            sys.exit(f"{error}\n{runs[run].path.name} failed.")
        except DeadKernelError:
            sys.exit(f"The kernel of {runs[run].path.name} died. If memory ran out, try JOBS=1 or LIGHT=1.")
        finally:
            stopping.set()
            while not all(run.done() for run in runs):
                for chapter in stale:
                    chapter.interrupt()
                wait(runs, timeout=10)
