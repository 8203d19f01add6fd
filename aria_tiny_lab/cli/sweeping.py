"""The start of `aria-lab sweep`, which has vLLM imported in its host process while it imports torch itself."""

from argparse import Namespace
from contextlib import nullcontext

from aria_tiny_lab.cli.output import Result
from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.vllm_engine.hosts import importing_early


def sweep(options: Namespace) -> Result:
    if options.engine_args and options.engine != "vllm":
        raise LabError("--engine-arg is for vLLM. Add --engine vllm.")
    if options.vllm is not None or options.python is not None or options.kernels != "torch":
        if options.engine == "lab":
            raise LabError("--vllm, --python and --kernels are for vLLM, and not for --engine lab.")
        options.engine = "vllm"
    is_plain_vllm = options.engine == "vllm" and not options.engine_args  # arguments may yet be refused
    with importing_early(options.vllm, options.python) if is_plain_vllm else nullcontext():
        from aria_tiny_lab.cli import experiments

        return experiments.sweep(options)
