"""The catalogue: each mechanism from a public report, reduced to a small change, with the verdict that it deserves."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from aria_tiny_lab.faults import local, sharded
from aria_tiny_lab.faults.places import DoesNotApply, Target
from aria_tiny_lab.models.products import Float32Products
from aria_tiny_lab.parallel.collectives import Group, Place
from aria_tiny_lab.tracing.recorder import record_by
from aria_tiny_lab.tracing.trace import Trace
from aria_tiny_lab.verdict import Verdict

LOGIC, PRECISION, NOISE = Verdict.LOGIC, Verdict.PRECISION, Verdict.NOISE
RANKS, DECODE_STEPS = 3, 4  # three ranks are the fewest whose order in a sum can matter


@dataclass(frozen=True)
class Case:
    name: str
    verdict: Verdict
    source: str
    inject: Callable[[Target], str | None]
    parallel: bool = False
    prepare: Callable[[Target], None] | None = None  # applied to the reference too

    def reference(self, model: Any, layer: int) -> Any:
        if self.prepare:
            self.prepare(Target(model := copy.deepcopy(model), layer))
        return model

    def run(self, model: Any, layer: int, ids: Tensor, group: Group | None = None) -> tuple[Trace, str | None] | None:
        """Record a changed copy of `model`. Returns the trace and the fault's place; None if it does not apply."""
        target = Target(copy.deepcopy(self.reference(model, layer)), layer)
        if group:
            sharded.shard(target, group)
        try:
            place = self.inject(target)
        except DoesNotApply:
            return None
        return record_by(target.model, ids, None, DECODE_STEPS, by_role=self.parallel), place


CASES = {
    case.name: case
    for case in (
        Case("shared experts reduced twice", LOGIC, "vllm#49366", sharded.shared_reduced_twice, True),
        Case("shared experts never reduced", LOGIC, "vllm#39181", sharded.shared_never_reduced, True),
        Case("block reduced twice", LOGIC, "sglang#37199", sharded.block_reduced_twice, True),
        Case("bias added on every rank", LOGIC, "torchtitan#4245", sharded.bias_on_every_rank, True),
        Case("gate/up cut contiguously", LOGIC, "vllm#3775", sharded.contiguous_gate_up, True),
        Case("Q/K norm per shard", LOGIC, "exllamav3#141", sharded.norm_per_shard, True),
        Case("vocabulary padding in the softmax", LOGIC, "Megatron-LM#2370", sharded.vocabulary_padding, True),
        Case("routed scale applied twice", LOGIC, "vllm#24119", local.routed_scale_twice),
        Case("top-k not renormalised", LOGIC, "torchtitan#1448", local.skip_renormalisation),
        Case("RoPE channels paired wrongly", LOGIC, "vllm#42765", local.rope_pairs),
        Case("eps ten times too small", LOGIC, "llama.cpp#2374", local.smaller_eps),
        Case("positions restart in decoding", LOGIC, "transformers#15751", local.restart_positions),
        Case("float16 overflow", PRECISION, "vllm#13232", local.float16_overflow, prepare=local.large_activations),
        Case("router logits in bfloat16", PRECISION, "sglang#33764", local.bfloat16_router),
        Case("truncating cast", PRECISION, "aiter#5151", local.truncating_norm),
        Case("another chunking of sums", NOISE, "vllm#48272", local.other_chunking),
        Case("partial sums rounded on each rank", NOISE, "pytorch#144359", lambda target: None, True),
        Case("ranks summed in another order", NOISE, "vllm#57042", sharded.rotated_ranks, True),
        Case("another sum order at a tie", NOISE, "vllm#57365", local.other_sum_order, prepare=local.tie_router),
        Case("eager attention", NOISE, "", local.eager_attention),
        Case("norms that cast once", NOISE, "", local.one_cast_norms),
        Case("no change", NOISE, "", lambda target: None),
    )
}
# This one leaves no trace to diagnose. The collective log reports it.
HANG = Case("one rank skips a collective", LOGIC, "vllm#43547", sharded.skipped_collective, True)


class CaseWorker:
    """A rank that runs the parallel cases."""

    def __init__(self, rank: int, place: Place) -> None:
        torch.set_grad_enabled(False)
        self.group = Group(rank, place)

    def hold(self, model: Any) -> None:
        self.model = model

    def run(self, name: str, layer: int, ids: Tensor) -> tuple[Trace, str | None] | None:
        with Float32Products(keep=False):
            return (CASES | {HANG.name: HANG})[name].run(self.model, layer, ids, self.group)
