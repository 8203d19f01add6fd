"""Start each chapter's kernel by forking a host process that has imported torch and transformers already.

Those imports take several seconds, and every chapter would repeat them. The host imports nothing of a chapter's and
computes nothing, so each kernel still starts from the same fresh state. A GPU's driver does not survive a fork, so
this is only for machines that have no GPU.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from forked_hosts import fork_hosts_from
from jupyter_client import KernelConnectionInfo, KernelManager
from jupyter_client.provisioning import LocalProvisioner

from aria_tiny_lab.core.processes.ranks import Host, Ranks
from aria_tiny_lab.core.processes.rendezvous import Rendezvous

_PRELOAD = (
    __name__,
    "httpx",
    "ipykernel.kernelapp",
    "matplotlib.backends.backend_agg",
    "matplotlib.figure",
    "pandas",
    "transformers.generation.utils",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
)


class _Kernel:
    """This runs in the forked process, which is the host's only rank."""

    def __init__(self, rank: int, rendezvous: Rendezvous, env: dict[str, str], forker: str) -> None:
        import torch

        from aria_tiny_lab.core.processes.capacity import share_cores

        torch.set_num_threads(share_cores(1))
        scratch = os.environ["TMPDIR"]  # the host removes it, with whatever a chapter leaves there
        os.environ.clear()  # the host's own settings, such as its PYTHONPATH, must not reach what a chapter starts
        os.environ.update(env, TMPDIR=scratch)
        fork_hosts_from(forker)

    def pid(self) -> int:
        return os.getpid()

    def run(self, arguments: list[str], folder: Path) -> None:
        from ipykernel.kernelapp import IPKernelApp

        try:
            os.chdir(folder)
            IPKernelApp.launch_instance(arguments)
        finally:
            os._exit(0)


class _Process:
    """As much of `subprocess.Popen` as Jupyter uses, for a process that is the host's child and not ours."""

    stdin = stdout = stderr = None

    def __init__(self, pid: int) -> None:
        self.pid, self._process = pid, psutil.Process(pid)

    def poll(self) -> int | None:
        return None if self._process.is_running() else 0

    def wait(self) -> None:
        self._process.wait()

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)


class _Forking(LocalProvisioner):
    ranks: Ranks

    async def launch_kernel(self, cmd: list[str], **kwargs: Any) -> KernelConnectionInfo:
        self.process = _Process(*self.ranks.call("pid"))
        self.ranks.ask("run", cmd[cmd.index("-f") :], Path(kwargs["cwd"]).absolute())
        return self.connection_info


def kernel_host(env: dict[str, str]) -> Host:
    """It can serve one kernel at a time."""
    return Host(_PRELOAD, env)


@contextmanager
def forking_from(host: Host, manager: KernelManager, env: dict[str, str], forker: str) -> Iterator[None]:
    """The kernel that `manager` starts in here is a fork of the host. Whatever is left of it is ended afterwards.

    `forker` is the address from which the kernel gets its engines' hosts.
    """
    with host.ranks(1, _Kernel, env, forker) as ranks:
        manager.provisioner = _Forking(kernel_spec=manager.kernel_spec, parent=manager)
        manager.provisioner.ranks = ranks
        yield
