"""A dense model and an MoE at TP=2 in every release of vLLM, or in those named, with both kinds of kernel.

The quick kernels run every workload, and the interpreted ones a single request. Each release must also serve.
"""

import itertools
import sys
import tempfile
from pathlib import Path

import torch

from aria_tiny_lab import LabError, Verdict
from aria_tiny_lab.core.models.checkpoint import Checkpoint
from aria_tiny_lab.tool.check.check import check_in
from aria_tiny_lab.tool.check.settings import KERNELS, Settings
from aria_tiny_lab.tool.survey.architectures import CONFIGS
from aria_tiny_lab.tool.tiny.tiny import tiny_checkpoint
from aria_tiny_lab.vllm_engine import releases
from aria_tiny_lab.vllm_engine.engine import VllmEngine

MODELS = ("llama", "mixtral")


def is_clean(engine: VllmEngine, model: str, kernels: str) -> bool:
    workloads = ["single"] if kernels == "triton" else []
    print(engine.runtime.version, model, kernels, end=": ")
    try:
        report = check_in(engine, Settings(CONFIGS / model, 2, tiny=True, workloads=workloads, kernels=kernels), False)
    except LabError as error:
        print(error)
        return False
    clean = all(each.verdict == Verdict.NOISE for each in report.workloads) and "was skipped" not in str(report)
    print(f"{report.verdict} in {len(report.workloads)} workloads" if clean else report, flush=True)
    return clean


def serves(engine: VllmEngine) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        checkpoint, _ = tiny_checkpoint(Checkpoint("mixtral", CONFIGS / "mixtral"), 1, Path(folder))
        try:
            with engine.serve(checkpoint, 1, torch.float32):
                print(engine.runtime.version, "serves", flush=True)
        except LabError as error:
            print(engine.runtime.version, error, flush=True)
            return False
    return True


if __name__ == "__main__":
    results = []
    for version in sys.argv[1:] or map(str, releases.published()):
        with VllmEngine(vllm=version) as engine:
            results += [is_clean(engine, *pair) for pair in itertools.product(MODELS, KERNELS)]
            results.append(serves(engine))
    print(f"{sum(results)} of {len(results)} are clean.")
    sys.exit(not all(results))
