"""The start of `aria-lab sweep`, which has its engine imported in a host process while it imports torch itself."""

from argparse import Namespace
from contextlib import AbstractContextManager, nullcontext

from aria_tiny_lab.cli.output import Result
from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.processes import early_hosts
from aria_tiny_lab.core.processes.ranks import Host
from aria_tiny_lab.vllm_engine.hosts import importing_early

_LAB_ENGINE = "aria_tiny_lab.incidents.aria.engine"


def _importing_the_engine(options: Namespace) -> AbstractContextManager[None]:
    if options.engine != "vllm":
        return early_hosts.offer(_LAB_ENGINE, Host([_LAB_ENGINE]))
    if options.engine_args:  # they may yet be refused
        return nullcontext()
    return importing_early(options.vllm, options.python)


def sweep(options: Namespace) -> Result:
    if options.engine_args and options.engine != "vllm":
        raise LabError("--engine-arg is for vLLM. Add --engine vllm.")
    if options.vllm is not None or options.python is not None or options.kernels != "torch":
        if options.engine == "lab":
            raise LabError("--vllm, --python and --kernels are for vLLM, and not for --engine lab.")
        options.engine = "vllm"
    with _importing_the_engine(options):
        from aria_tiny_lab.cli import experiments

        return experiments.sweep(options)
