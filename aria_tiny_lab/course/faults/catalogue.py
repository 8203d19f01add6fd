"""The one catalogue of planted faults, and how to run one that changes a model: here, or on ranks if it needs them."""

import copy
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor

from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.models.parts import DoesNotApply, Target
from aria_tiny_lab.core.models.products import Float32Products
from aria_tiny_lab.core.processes.group import Group
from aria_tiny_lab.core.processes.rendezvous import Rendezvous
from aria_tiny_lab.core.traces.contents import identity
from aria_tiny_lab.core.traces.engine_recorder import EngineRecorder
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.core.workload import Request
from aria_tiny_lab.course.faults import in_vllm, local, quantised, sharded
from aria_tiny_lab.course.faults.fault import NOISE, Fault, InModel
from aria_tiny_lab.tool.recording.decoding import Decoding
from aria_tiny_lab.tool.recording.recorder import record

RANKS, DECODE_STEPS = 3, 4  # three ranks are the fewest whose order in a sum can matter
CATALOGUE: list[Fault] = [*sharded.FAULTS, *local.FAULTS, *in_vllm.FAULTS, *quantised.FAULTS]
_IN_MODELS = [fault for fault in CATALOGUE if isinstance(fault, InModel)]
CASES = {case.name: case for case in sorted(_IN_MODELS, key=lambda case: case.verdict == NOISE)}  # the faults first
# This one leaves no trace to diagnose. The collective log reports it.
HANG = InModel(
    name="one rank skips a collective", source="vllm#43547", inject=sharded.skipped_collective, parallel=True
)


def quick_products(model: Model) -> AbstractContextManager:
    """A float32 model gains nothing by `Float32Products`, which passes every operation through Python."""
    return nullcontext() if model.dtype == torch.float32 else Float32Products(keep=False)


def record_as_engine(model: Model, ids: Tensor, decode_steps: int, rank: int = 0) -> Trace:
    """Record a transformers model at the sites that an engine has."""
    decoding, requests = Decoding(model, ids, decode_steps=decode_steps), torch.arange(len(ids))[:, None]
    with torch.no_grad(), EngineRecorder(model, identity(model.config), rank) as recorder:
        for logits in decoding.steps():
            positions = torch.arange(decoding.ids.shape[1])[-logits.shape[1] :]
            recorder.end_step(requests, positions, logits)
    sequences = [(row, Request(ids.shape[1])) for row in decoding.ids.tolist()]
    return recorder.trace(sequences, logits.dtype, engine="transformers")


def run_case(
    case: InModel, model: Model, layer: int, ids: Tensor, group: Group | None = None
) -> tuple[Trace, str | None] | None:
    """Record a changed copy of `model`. Returns the trace and the fault's place; None if the case does not apply."""
    target = Target(copy.deepcopy(case.reference(model, layer)), layer)
    if group:
        sharded.shard(target, group)
    try:
        place = case.inject(target)
    except DoesNotApply:
        return None
    if group:
        return record_as_engine(target.model, ids, DECODE_STEPS, group.rank), place
    return record(target.model, ids, decode_steps=DECODE_STEPS), place


class CaseWorker:
    """A rank that runs the parallel cases."""

    def __init__(self, rank: int, rendezvous: Rendezvous) -> None:
        torch.set_grad_enabled(False)
        self.group, self.trace_file = Group(rank, rendezvous), rendezvous.trace_file(rank)

    def hold(self, model: Model) -> None:
        self.model = model

    def run(self, name: str, layer: int, ids: Tensor) -> tuple[Path, str | None] | None:
        with quick_products(self.model):
            result = run_case((CASES | {HANG.name: HANG})[name], self.model, layer, ids, self.group)
        if result is None:
            return None
        trace, place = result
        trace.save(self.trace_file)
        return self.trace_file, place
