"""The engines as the first edition's chapters call them, with each incident's switch as a method. See `_moved`."""

from contextlib import AbstractContextManager

import torch

from aria_tiny_lab.incidents.aria import engine as lab
from aria_tiny_lab.incidents.aria.fix import set_fixed
from aria_tiny_lab.incidents.rms_norm.in_vllm import norm_calls, set_norms
from aria_tiny_lab.models.checkpoint import Checkpoint
from aria_tiny_lab.vllm_engine import engine as vllm
from aria_tiny_lab.vllm_engine.serving import Server


class _LiveWithSwitches(vllm.LiveVllm):
    def set_fixed(self, fixed: bool) -> bool:
        return self.apply(set_fixed, fixed=fixed)

    def set_norms(self, plain: str, fused: str) -> None:
        self.apply(set_norms, plain=plain, fused=fused)

    def norm_calls(self) -> dict[str, int]:
        return self.apply(norm_calls)


class LabEngine(lab.LabEngine):
    live = _LiveWithSwitches


class VllmEngine(vllm.VllmEngine):
    live = _LiveWithSwitches

    def serve(  # type: ignore[override]
        self, checkpoint: Checkpoint, tp: int, dtype: torch.dtype, fixed: bool = False, port: int = 0, tokens: int = 512
    ) -> AbstractContextManager[Server]:
        return super().serve(checkpoint, tp, dtype, set_fixed if fixed else None, port, tokens)
