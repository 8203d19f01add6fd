"""Compare the trace's sample of each weight with the reference's: is it the same model, and how does one differ?"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from aria_tiny_lab.core.casts import mantissa_bits
from aria_tiny_lab.core.dtypes import dtype_name
from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.traces.contents import identity, sampled_block
from aria_tiny_lab.core.traces.sites import Pairing, Role
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.tool.diagnosis import thresholds as t
from aria_tiny_lab.tool.findings import Finding, logic_bug, precision_defect


def _peak(errors: Tensor) -> float:
    """A row's largest error over its rms, on average."""
    return (errors.abs().amax(-1) / errors.square().mean(-1).sqrt()).nanmean().item()


@dataclass(frozen=True)
class WeightSample:
    name: str
    reference: Tensor  # [rows, columns], rounded as the candidate stores it
    candidate: Tensor
    eps: float  # of that storage
    is_matrix: bool

    @property
    def gap(self) -> float:
        return (self.candidate - self.reference).norm().item() / (self.reference.norm().item() or 1)

    def _factor(self) -> float | None:
        """If the candidate's values are one multiple of the reference's."""
        candidate, reference = self.candidate.double(), self.reference.double()
        factor = (candidate * reference).sum() / reference.square().sum()
        left = (candidate - factor * reference).norm() / reference.norm()
        return factor.item() if left <= min(self.eps, t.FIT_MAX_SHARE * self.gap) else None

    def _is_a_rounding(self) -> bool:
        """To a float with fewer bits, or to levels, which leaves errors that are even and show no pattern."""
        errors = self.candidate - self.reference
        if self.gap > t.LARGEST_ROUNDING_ERROR:
            return False
        if (errors.abs() <= 2.0 ** -mantissa_bits(self.candidate) * self.reference.abs() + t.FLOAT16_UNDERFLOW).all():
            return True
        spectrum = torch.linalg.svdvals(errors)
        if spectrum[-1] < t.LOW_RANK * spectrum[0]:
            return False
        to_integers = _peak(errors) < t.EVEN_ERRORS_PEAK
        to_a_scaled_float = _peak((errors / self.reference).nan_to_num(0, 0, 0)) < t.EVEN_RELATIVE_PEAK
        return to_integers or to_a_scaled_float

    def cause(self) -> Finding:
        if not self.candidate.any():
            return logic_bug("other weights", f"other weights: {self.name} is zero, as if it was never loaded.")
        factor = self._factor()
        if factor is not None:
            sentence = f"other weights: {self.name} is {factor:.4g} times the reference's."
            return logic_bug("other weights", sentence, factor=factor)
        finding = f"sampled values of {self.name} differ from the reference's by {self.gap:.2%}"
        if self.candidate.isfinite().all() and self._is_a_rounding():
            return precision_defect("too few bits", f"too few bits: {finding}, as rounding them would.", gap=self.gap)
        return logic_bug("other weights", f"other weights: {finding}, and not as rounding would.", gap=self.gap)


def _samples(reference: Model, trace: Trace) -> Iterator[WeightSample]:
    tensors = dict(reference.named_parameters(remove_duplicate=False))
    embedding = reference.get_input_embeddings().weight
    for name, weight in trace.weights.items():
        if name == Role.EMBEDDING:  # an engine's
            name = next(name for name, tensor in tensors.items() if tensor is embedding)
        if weight.sample is None or name not in tensors:
            continue
        stored = getattr(torch, weight.dtype) if weight.dtype else trace.dtype
        candidate = torch.tensor(weight.sample)
        expected = sampled_block(tensors[name])[: len(candidate), : candidate.shape[1]].cpu().to(stored).float()
        if expected.shape == candidate.shape:
            yield WeightSample(name, expected, candidate, torch.finfo(stored).eps, tensors[name].dim() > 1)


def weight_samples(reference: Model, trace: Trace) -> list[WeightSample]:
    return list(_samples(reference, trace))


def _mostly_above(gaps: list[float], limit: float) -> bool:
    return sum(gap > limit for gap in gaps) > len(gaps) / 2


def require_model_and_trace(reference: Model, trace: Trace) -> None:
    if not isinstance(trace, Trace):
        raise LabError(f"diagnose takes a Trace from record() or Trace.load(), not {type(trace).__name__}.")
    if not isinstance(reference, nn.Module) or not hasattr(reference, "get_input_embeddings"):
        raise LabError(f"The reference must be a transformers causal language model, not {type(reference).__name__}.")


def require_same_architecture(reference: Model, trace: Trace) -> None:
    embedding = reference.get_input_embeddings().weight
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
