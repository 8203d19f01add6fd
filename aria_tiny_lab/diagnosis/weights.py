"""How a weight of the candidate differs from the reference's, from the block of it that the trace holds."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from aria_tiny_lab.diagnosis import thresholds as t
from aria_tiny_lab.diagnosis.findings import Finding, logic_bug, precision_defect
from aria_tiny_lab.kernels.casts import mantissa_bits
from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.tracing.contents import sampled_block
from aria_tiny_lab.tracing.sites import Role
from aria_tiny_lab.tracing.trace import Trace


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
