"""Start the hosts of a build's engines by forking one process that has imported their libraries already.

The chapters start about twenty hosts, and each would spend most of its start on importing the same libraries. vLLM is
not among those that are shared, so each host still imports the release that it was asked for. As with the kernels, this
is only for machines that have no GPU.
"""

import functools
import gc
import importlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client, Connection, Listener
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import NoReturn

from aria_tiny_lab.core.processes import host, ranks
from aria_tiny_lab.core.processes.ranks import Host, HostStart
from aria_tiny_lab.core.processes.rendezvous import Rendezvous
from aria_tiny_lab.vllm_engine import cpu

_LIBRARIES = (
    "torch",
    "torch._inductor.lowering",
    "transformers.generation.utils",
    "transformers.modeling_utils",
    "transformers.models.auto.processing_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "transformers.tokenization_mistral_common",
    "aiohttp",
    "compressed_tensors",
    "fastapi",
    "openai",
    "pandas",
    "xgrammar",
)


@functools.cache
def _import_libraries() -> None:
    gc.disable()  # importing makes millions of objects and no garbage
    for name in _LIBRARIES:
        with suppress(ImportError):  # some come only with vLLM
            importlib.import_module(name)
    gc.freeze()
    assert "vllm" not in sys.modules, "every host would get this release, whichever it was asked for"


def _become_host(start: HostStart, descriptor: int) -> NoReturn:
    """Take on all that a new Python would have been started with."""
    with start.log.open("ab") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    os.environ.clear()
    os.environ.update(start.env)
    tempfile.tempdir = None  # so that TMPDIR is read again
    sys.path[:0] = start.env["PYTHONPATH"].split(os.pathsep)
    host.main(str(descriptor), str(start.scratch), *start.preload)


def _run_host(caller: Connection) -> NoReturn:
    """The caller is not the host's parent, so this process waits for the host and passes on its exit status."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        start, folder = caller.recv()
        descriptor = recv_handle(caller)
        if (pid := os.fork()) == 0:
            os.setsid()
            os.chdir(folder)
            caller.close()
            _become_host(start, descriptor)
        os.close(descriptor)
        caller.send(pid)
        caller.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


class _Forker:
    """This is its own host's only rank. It imports nothing until a chapter first asks for a host."""

    def __init__(self, rank: int, rendezvous: Rendezvous) -> None:
        self.listener = Listener(str(rendezvous.folder / "hosts"), backlog=16)  # only this user can enter that folder

    def address(self) -> str:
        return self.listener.address

    def serve(self) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nothing waits for its children
        while True:
            with self.listener.accept() as caller:
                _import_libraries()
                if os.fork() == 0:
                    self.listener.close()
                    _run_host(caller)


class _ForkedHost:
    """As much of `subprocess.Popen` as a `Host` uses."""

    def __init__(self, address: str, start: HostStart, descriptor: int) -> None:
        self._forker = Client(address)
        self._forker.send((start, Path.cwd()))
        send_handle(self._forker, descriptor, None)
        self.pid: int = self._forker.recv()
        self._status: int | None = None

    def poll(self) -> int | None:
        if self._status is None and self._forker.poll():
            with self._forker:
                self._status = self._forker.recv()
        return self._status

    def wait(self, timeout: float | None = None) -> int | None:
        if self._status is None and not self._forker.poll(timeout):
            raise subprocess.TimeoutExpired("the host", timeout)
        return self.poll()


@contextmanager
def host_forker(env: dict[str, str]) -> Iterator[str]:
    """Yields the address of its Unix socket. Triton reads the CPU plugin's settings as it is imported."""
    with Host([__name__], env | cpu.ENVIRONMENT) as its_host, its_host.ranks(1, _Forker) as forker:
        [address] = forker.call("address")
        forker.ask("serve")
        yield address


def fork_hosts_from(address: str) -> None:
    """From now on, in this process. A host that needs another Python still starts in the usual way."""
    usual_start = ranks.start_host

    def start_host(start: HostStart, descriptor: int) -> subprocess.Popen | _ForkedHost:
        if start.python != sys.executable:
            return usual_start(start, descriptor)
        return _ForkedHost(address, start, descriptor)

    ranks.start_host = start_host
