"""Start ranks, call them, and leave nothing behind however that ends.

with Host() as host, host.ranks(4, Worker, argument) as ranks:   # Worker(rank, rendezvous, argument) in each
    answers = ranks.call("method", 1, 2)                         # one answer a rank
"""

import importlib
import io
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, NamedTuple, Self

import psutil

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.files import cache_dir
from aria_tiny_lab.core.processes.host import Raised, end_session
from aria_tiny_lab.core.processes.rendezvous import Collective, Rendezvous, disagreement, read_log, timeout_seconds

_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "VLLM_NO_USAGE_STATS": "1", "TQDM_DISABLE": "1"}
FEWER_PAGE_FAULTS = {
    # glibc would hand each large tensor's pages back when it is freed, and fault them in again for the next one.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**27),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # pages of 2 MB, where Linux offers them
}
_LOGS_KEPT = 20
_REASON_LENGTH = 600
_DEATH_SECONDS, _ECHO_SECONDS = 0.3, 5  # how long to wait for word of a graver failure in another rank
CALLERS_THREADS = "ARIA_LAB_CALLERS_THREADS"  # the OMP_NUM_THREADS that a host replaces, kept as a limit for its ranks


class RankFailure(LabError):
    """`reason` names neither the log nor whichever rank spoke first. `types` are those of the rank's own errors."""

    def __init__(self, message: str, reason: str = "", types: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.reason, self.types = reason, types


def reason_of(error: LabError) -> str:
    """To quote inside a sentence of a report."""
    return one_line(error.reason if isinstance(error, RankFailure) else str(error), _REASON_LENGTH).rstrip(".")


def loopback_environment() -> dict[str, str]:
    """Settings that keep gloo, NCCL and vLLM on the loopback interface, whatever it is called."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == "127.0.0.1" for address in addresses):
            return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}", "VLLM_HOST_IP": "127.0.0.1"}
    raise LabError("No network interface has the address 127.0.0.1, and ranks talk only over loopback. Bring it up.")


@dataclass(frozen=True)
class Remote:
    """A worker class by name, for one whose module only the ranks may import."""

    module: str
    name: str

    def __call__(self, *args: Any) -> Any:
        return getattr(importlib.import_module(self.module), self.name)(*args)


class Interpreter(NamedTuple):
    python: str
    path: list[str]  # where it looks for modules, before its own folders

    @classmethod
    def this(cls) -> Self:
        return cls(sys.executable, list(map(os.path.abspath, sys.path)))

    @property
    def environment(self) -> dict[str, str]:
        """The working folder stays off the path: in a checkout of vLLM, it would hide the chosen release."""
        return {"PYTHONPATH": os.pathsep.join(self.path), "PYTHONSAFEPATH": "1"}


class _Pickler(pickle.Pickler):
    """The ranks may run under another Python, and `Path` has its home in different modules from one to the next."""

    def reducer_override(self, value: object) -> Any:
        return (Remote("pathlib", "Path"), (str(value),)) if isinstance(value, Path) else NotImplemented


class HostStart(NamedTuple):
    python: str
    env: dict[str, str]
    scratch: Path
    preload: Sequence[str]
    log: Path


def start_host(start: HostStart, descriptor: int) -> subprocess.Popen:
    """`descriptor` is the host's end of its connection. The book's build replaces this with a quicker way."""
    command = [start.python, "-m", "aria_tiny_lab.core.processes.host", str(descriptor), str(start.scratch)]
    with start.log.open("wb") as log:
        return subprocess.Popen(
            [*command, *start.preload],
            env=start.env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[descriptor],
            start_new_session=True,
        )


class Host:
    """Our end of the host process. Its output goes to a log file, which is kept only after a failure."""

    def __init__(
        self,
        preload: Sequence[str] = (),
        env: dict[str, str] | None = None,
        local: bool = True,
        interpreter: Interpreter | None = None,
    ) -> None:
        interpreter = interpreter or Interpreter.this()
        env = FEWER_PAGE_FAULTS | os.environ | _QUIET | (loopback_environment() if local else {}) | (env or {})
        logs = cache_dir("logs")
        for old in sorted(logs.glob("*.log"))[:-_LOGS_KEPT]:
            old.unlink(missing_ok=True)
        # The ranks put Unix sockets here, and their paths must be short.
        short = len(tempfile.gettempdirb()) < 45 or not os.access("/tmp", os.W_OK)
        self.scratch = Path(tempfile.mkdtemp(prefix="aria-lab-", dir=None if short else "/tmp"))
        self.log, self.failed = logs / f"{time.strftime('%Y%m%d-%H%M%S')}-{self.scratch.name}.log", False
        env |= {"TMPDIR": str(self.scratch)} | interpreter.environment
        env[CALLERS_THREADS] = env.get("OMP_NUM_THREADS", "")
        env |= {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}  # no thread pool before the fork
        env.setdefault("GOMP_SPINCOUNT", "10000")  # on a busy machine, OpenMP's long spin makes a run ten times slower
        self.connection, theirs = Pipe()
        start = HostStart(interpreter.python, env, self.scratch, preload, self.log)
        with theirs:
            self.process = start_host(start, theirs.fileno())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.connection.close()
        try:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(1)  # it cleans up by itself, unless it is still importing
        finally:
            end_session(self.process.pid)
            self.process.wait()
            shutil.rmtree(self.scratch, ignore_errors=True)
            if not self.failed:
                self.log.unlink(missing_ok=True)

    def failure(self, message: str, reason: str | None = None, types: Sequence[str] = ()) -> RankFailure:
        self.failed = True
        return RankFailure(f"{message}\nThe full log is in {self.log}", reason or message, types)

    @contextmanager
    def ranks(
        self, size: int, worker: Callable[..., Any], *args: Any, timeout: float | None = None
    ) -> Iterator["Ranks"]:
        """`timeout` is how long a rank waits for the others in a collective, in seconds."""
        rendezvous = Rendezvous(size, Path(tempfile.mkdtemp(dir=self.scratch)), timeout or timeout_seconds())
        ranks = Ranks(self, rendezvous)
        try:
            ranks.send("fork", size)
            ranks.call(worker, rendezvous, *args)
            yield ranks
        except KeyboardInterrupt:
            self.close()  # a message may be half read
            raise
        finally:
            with suppress(EOFError, OSError):
                self.connection.send(("stop", None))
                while self.connection.recv()[1] != "stopped":
                    pass


class Ranks:
    def __init__(self, host: Host, rendezvous: Rendezvous) -> None:
        self.host, self.rendezvous = host, rendezvous

    def send(self, command: str, payload: Any) -> None:
        with suppress(ConnectionError):  # the next read says why
            self.host.connection.send((command, payload))

    def call(self, method: str | Callable[..., Any], *args: Any) -> list[Any]:
        self.ask(method, *args)
        return self.answers()

    def ask(self, method: str | Callable[..., Any], *args: Any) -> None:
        request = io.BytesIO()
        _Pickler(request).dump((method, args))
        self.send("send", request.getvalue())

    def answers(self) -> list[Any]:
        answers: dict[int | None, Any] = {}
        while len(answers) < self.rendezvous.size:
            rank, outcome, payload = self._receive()
            if outcome != "done":
                raise self._explain(rank, outcome, payload)
            answers[rank] = pickle.loads(payload)  # from our own child, over a private socket pair
        return [answers[rank] for rank in range(self.rendezvous.size)]

    def collectives(self) -> list[Collective]:
        """Every collective so far, rank by rank."""
        return read_log(self.rendezvous.folder)

    def _receive(self) -> tuple[int | None, str, Any]:
        try:
            return self.host.connection.recv()
        except (EOFError, OSError):
            return None, "died", self.host.process.wait()

    def _first_cause(self, rank: int | None, outcome: str, payload: Any) -> tuple[int | None, Raised | int]:
        """The rank at fault, with its error or its exit status.

        A rank that dies or times out makes its peers fail in their collectives too, and their word may arrive first.
        """
        start = time.monotonic()
        while rank is not None and outcome == "raised":
            error = Raised(**payload)
            is_echo = error.in_collective and not self._timed_out(error)
            patience = _ECHO_SECONDS if is_echo else _DEATH_SECONDS
            if not self.host.connection.poll(max(start + patience - time.monotonic(), 0)):
                break
            event = self._receive()
            if event[1] == "died" or (event[1] == "raised" and (is_echo or self._timed_out(Raised(**event[2])))):
                rank, outcome, payload = event
        return rank, Raised(**payload) if outcome == "raised" else payload

    def _timed_out(self, error: Raised) -> bool:
        return error.in_collective and error.seconds >= self.rendezvous.timeout

    def _disagreement(self) -> str:
        return disagreement(self.collectives(), self.rendezvous.size)

    def _explain(self, *event: Any) -> LabError:
        rank, cause = self._first_cause(*event)
        who = "The ranks' host process" if rank is None else f"Rank {rank}"
        if isinstance(cause, Raised) and self._timed_out(cause):
            wait = f"timed out after {self.rendezvous.timeout:g} s in a collective (ARIA_LAB_TIMEOUT sets this)"
            return self.host.failure(f"{who} {wait}. {self._disagreement()}")
        if isinstance(cause, Raised):
            message = f"{who} failed: {cause.message}"
            if cause.in_collective:
                message += f" {self._disagreement()}"
            return self.host.failure(message, cause.message, cause.types)
        if cause >= 0:
            return self.host.failure(f"{who} exited with status {cause}.")
        hint = " (out of memory?)" if -cause == signal.SIGKILL else ""
        message = f"{who} was killed by {signal.Signals(-cause).name}{hint}."
        if -cause == signal.SIGABRT:  # gloo aborts on unequal sizes, and NCCL on a time-out
            message += f" {self._disagreement()}"
        return self.host.failure(message)
