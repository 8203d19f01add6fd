"""Is the trace from the reference's model at all?"""

import math

import torch
from torch import nn

from aria_tiny_lab.diagnosis import thresholds as t
from aria_tiny_lab.dtypes import dtype_name
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.tracing.contents import identity, sample
from aria_tiny_lab.tracing.sites import Role
from aria_tiny_lab.tracing.trace import Trace


def weight_gaps(reference: Model, trace: Trace) -> dict[str, float]:
    """How far the trace's few values of each weight lie from the reference's, once stored alike."""
    tensors = dict(reference.named_parameters()) | {Role.EMBEDDING: reference.get_input_embeddings().weight}
    gaps = {}
    for name, weight in trace.weights.items():
        if weight.sample is None or name not in tensors:
            continue
        stored = getattr(torch, weight.dtype) if weight.dtype else trace.dtype
        expected = torch.tensor(sample(tensors[name])).to(stored).tolist()
        if len(expected) == len(weight.sample):
            gaps[name] = math.dist(expected, weight.sample) / (math.hypot(*expected) or 1)
    return gaps


def _mostly_above(gaps: dict[str, float], limit: float) -> bool:
    return sum(gap > limit for gap in gaps.values()) > len(gaps) / 2


def require_same_model(reference: Model, trace: Trace) -> None:
    if not isinstance(trace, Trace):
        raise LabError(f"diagnose takes a Trace from record() or Trace.load(), not {type(trace).__name__}.")
    if not isinstance(reference, nn.Module) or not hasattr(reference, "get_input_embeddings"):
        raise LabError(f"The reference must be a transformers causal language model, not {type(reference).__name__}.")
    embedding = reference.get_input_embeddings().weight  # type: ignore[operator]
    for name, expected in identity(reference.config).items():
        if trace.model.get(name) != expected:
            raise LabError(
                f"The trace is from another model: its {name} is {trace.model.get(name)!r}, "
                f"and the reference's is {expected!r}."
            )
    if trace.input_ids.max() >= len(embedding):
        raise LabError("The trace is from another model: it has tokens beyond the reference's vocabulary.")
    gaps = weight_gaps(reference, trace)
    if _mostly_above(gaps, t.OTHER_WEIGHTS):
        raise LabError("The trace is from another model: the architecture is the reference's, but the weights are not.")
    is_coarser = torch.finfo(embedding.dtype).eps > torch.finfo(trace.dtype).eps
    if is_coarser and _mostly_above(gaps, t.ROUNDED_WEIGHTS):
        raise LabError(
            f"The reference's weights were rounded to {dtype_name(embedding.dtype)}, and the trace's were not. "
            "Load it in float32."
        )
