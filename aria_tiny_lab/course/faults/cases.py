"""Every case, and running one: in this process, or on ranks if it needs collectives."""

import copy
from pathlib import Path

import torch
from torch import Tensor

from aria_tiny_lab.course.faults import local, sharded
from aria_tiny_lab.course.faults.case import LOGIC, NOISE, Case
from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.models.parts import DoesNotApply, Target
from aria_tiny_lab.models.products import Float32Products
from aria_tiny_lab.processes.group import Group
from aria_tiny_lab.processes.rendezvous import Rendezvous
from aria_tiny_lab.tracing.contents import identity
from aria_tiny_lab.tracing.decoding import Decoding
from aria_tiny_lab.tracing.engine_recorder import EngineRecorder
from aria_tiny_lab.tracing.recorder import record
from aria_tiny_lab.tracing.rows import Request
from aria_tiny_lab.tracing.trace import Trace

RANKS, DECODE_STEPS = 3, 4  # three ranks are the fewest whose order in a sum can matter
_FAULTS_FIRST = sorted(sharded.CASES + local.CASES, key=lambda case: case.verdict == NOISE)
CASES = {case.name: case for case in _FAULTS_FIRST}
# This one leaves no trace to diagnose. The collective log reports it.
HANG = Case("one rank skips a collective", LOGIC, "vllm#43547", sharded.skipped_collective, parallel=True)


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
    case: Case, model: Model, layer: int, ids: Tensor, group: Group | None = None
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
        with Float32Products(keep=False):
            result = run_case((CASES | {HANG.name: HANG})[name], self.model, layer, ids, self.group)
        if result is None:
            return None
        trace, place = result
        trace.save(self.trace_file)
        return self.trace_file, place
