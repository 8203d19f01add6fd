"""Is the trace from the reference's model at all?"""

import torch
from torch import nn

from aria_tiny_lab.diagnosis import thresholds as t
from aria_tiny_lab.diagnosis.weights import WeightSample, weight_samples
from aria_tiny_lab.dtypes import dtype_name
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.tracing.contents import identity
from aria_tiny_lab.tracing.sites import Pairing
from aria_tiny_lab.tracing.trace import Trace


def _mostly_above(gaps: list[float], limit: float) -> bool:
    return sum(gap > limit for gap in gaps) > len(gaps) / 2


def require_same_architecture(reference: Model, trace: Trace) -> None:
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


def has_other_matrices(reference: Model, trace: Trace) -> bool:
    return any(sample.is_matrix and sample.gap > t.ROUNDED_WEIGHTS for sample in weight_samples(reference, trace))


def require_same_weights(reference: Model, trace: Trace) -> list[WeightSample]:
    """Returns the samples of the weights that it compared."""
    embedding = reference.get_input_embeddings().weight
    samples = weight_samples(reference, trace)
    gaps = [sample.gap for sample in samples if sample.is_matrix]
    if _mostly_above(gaps, t.OTHER_WEIGHTS):
        if trace.pairing == Pairing.BY_ROLE:  # an engine's trace samples the embedding alone, and it may misload that
            return samples
        raise LabError(
            "The trace is from another model: the architecture is the reference's, but the weights are not. "
            "If they are quantised, record it with keep_weights=True."
        )
    is_coarser = torch.finfo(embedding.dtype).eps > torch.finfo(trace.dtype).eps
    if is_coarser and _mostly_above(gaps, t.ROUNDED_WEIGHTS):
        raise LabError(
            f"The reference's weights were rounded to {dtype_name(embedding.dtype)}, and the trace's were not. "
            "Load it in float32."
        )
    return samples
