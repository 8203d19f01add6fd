"""Shortlist the roundings that could have made an error, without running each of the thousands that there are.

One backward pass through the tape carries the error back to every operand. If an operand was rounded, what arrives
there lines up with the error that rounding it makes. The shortlist proves nothing: each entry is then run for real.
"""

from collections import Counter, defaultdict
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from aria_tiny_lab.tool.diagnosis.formats import FORMATS, Format, Mode, has_mask, is_mask, to_levels
from aria_tiny_lab.tool.diagnosis.rounding import Rounding
from aria_tiny_lab.tool.diagnosis.tape import Operand, Step, Tape

# These trade time against the chance to find a rounding. None of them can make a wrong one count as reproduced.
_SAMPLE = 2048  # values of each operand, at least
# A short tape can afford more, and needs them: a trained matrix passes on only a few directions of its input's error.
_SAMPLE_IN_ALL = 2**16
_TURNS = 4  # of a loop, which stand for the rest
_BEST = 4  # by each of the measures
_SIGMAS = 3
_MOST_VALUES = 2**18  # a larger operand is cut to some of its rows, before its scales are found
_BIAS_SHARE = 0.6  # of a truncation's error, roughly
_SHARES = (0.02, 2.0)  # of the error, that a rounding may seem to explain

_MODES = (Mode.NEAREST, Mode.TRUNCATED, Mode.FLUSHED)
_FIXED = {mode: [each for each in FORMATS if each.mode == mode and not each.sharing] for mode in _MODES}
_SCALED = [each for each in FORMATS if each.sharing]
_IN_ORDER = [*(each for formats in _FIXED.values() for each in formats), *_SCALED]
_TRUNCATES = torch.tensor([each.mode == Mode.TRUNCATED and not each.sharing for each in _IN_ORDER])


def _column(formats: list[Format], field: str) -> Tensor:
    return torch.tensor([[float(getattr(each, field))] for each in formats])


_COLUMNS = {mode: [_column(_FIXED[mode], field) for field in ("bits", "smallest", "scale")] for mode in _MODES}


class _Match(NamedTuple):
    """How one operand's rounding errors line up with the error that is to be explained. Each is [formats]."""

    bias: Tensor  # the inner product with the part that only scales the operand
    detail: Tensor  # and with the rest, in the sample
    variance: Tensor  # of `detail`, by chance
    whole: Tensor  # the inner product in all, estimated from the sample
    values: Tensor  # how many the operand has


def _rounded_sample(values: Tensor, rows: tuple[Tensor, ...], width: int) -> Tensor:
    """[formats, sampled values]. Scales are found from all the values."""

    def pick(tensor: Tensor | float) -> Tensor:
        """[rows, width], or [rows, 1] for what a whole row shares."""
        narrowed = torch.atleast_1d(torch.as_tensor(tensor, device=values.device))[..., :width]
        return narrowed.expand(*values.shape[:-1], -1)[rows].cpu()

    sample = pick(values)
    rounded = [
        to_levels(sample.flatten() / scale, bits, least, mode).mul_(scale)
        for mode, (bits, least, scale) in _COLUMNS.items()
    ]
    spans: dict[object, tuple[Tensor, Tensor]] = {}
    for each in _SCALED:
        if (key := (each.sharing, each.has_offset)) not in spans:
            scale, offset = map(pick, each.scaling(values))
            spans[key] = scale * each.largest, offset
        scale, offset = spans[key][0] / each.largest, spans[key][1]
        levels = to_levels((sample - offset) / scale, each.bits, each.smallest, each.mode)
        rounded.append(levels.mul_(scale).add_(offset).flatten()[None])
    return torch.cat(rounded)


def _match(values: Tensor, gradient: Tensor, size: int) -> _Match:
    """The sample is of the rows that the error reaches most."""
    values, gradient, count = torch.atleast_2d(values), torch.atleast_2d(gradient), values.numel()
    reach = vector_norm(gradient, dim=-1).float().nan_to_num(0, 0, 0).flatten()
    along = vecdot(values, gradient).float().nan_to_num(0, 0, 0).sum()
    energy = reach.square().sum()
    if count > _MOST_VALUES and values.dim() == 2:  # a weight. The row with its largest value sets the tensor's scale
        kept = torch.cat([reach.topk(_MOST_VALUES // values.shape[1]).indices, values.abs().amax(1).argmax()[None]])
        values, gradient, reach = values[kept], gradient[kept], reach[kept]
    if has_mask(values):
        values = values.masked_fill(is_mask(values), 0)
    values = values.float()
    width = min(values.shape[-1], size)
    rows = torch.unravel_index(reach.topk(min(len(reach), size // width)).indices, values.shape[:-1])
    sample, arriving = (each[..., :width][rows].flatten().cpu() for each in (values, gradient))
    arriving = arriving.float().nan_to_num(0, 0, 0)
    errors = _rounded_sample(values, rows, width).sub_(sample).nan_to_num_(0, 0, 0)
    gains = (errors @ sample / (sample @ sample)).nan_to_num(0)
    products = errors.addr_(gains, sample, alpha=-1).mul_(arriving)  # of the errors without their gains
    share = (arriving.square().sum() / energy.cpu()).nan_to_num(1)
    bias, detail = gains * along.cpu(), products.sum(1)
    variance = vector_norm(products, dim=1).square()
    return _Match(bias, detail, variance, bias + detail / share, torch.full_like(bias, count))


def _matches(tape: Tape, known: list[Rounding], error: Tensor, sample: int) -> dict[Operand, _Match]:
    parts: dict[Operand, list[Tensor]] = defaultdict(list)
    turns: Counter[Operand] = Counter()
    formats = {each.where: each.format for each in known}
    probe = torch.zeros((), device=error.device, requires_grad=True)

    def keep(operand: Operand, values: Tensor, gradient: Tensor) -> None:
        parts[operand].append(torch.stack(_match(values, gradient, sample // min(turns[operand], _TURNS))))

    def watch(operand: Operand, _: Step, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        watched = value + probe.to(value.dtype)
        if operand in formats:
            return watched + (formats[operand].round(value.detach()) - value.detach()).nan_to_num(0, 0, 0)
        turns[operand] += 1
        if turns[operand] <= _TURNS:
            watched.register_hook(partial(keep, operand, value.detach()))
        return watched

    with torch.enable_grad():
        result = tape.run(watch)
        torch.autograd.grad(result, probe, error.to(result.dtype))
    matches = {operand: _Match(*torch.stack(each).sum(0)) for operand, each in parts.items()}
    return {
        operand: match._replace(whole=match.whole * turns[operand] / len(parts[operand]))
        for operand, match in matches.items()
    }


def _best(scores: Tensor, operands: list[Operand]) -> list[Rounding]:
    """`scores` is [operands, formats]. Each operand comes once, with its best format."""
    best, formats = scores.nan_to_num(-torch.inf, -torch.inf, -torch.inf).max(1)
    order = [index for index in best.argsort(descending=True, stable=True)[:_BEST].tolist() if best[index].isfinite()]
    return [Rounding(_IN_ORDER[int(formats[index])], operands[index]) for index in order]


def shortlist(tape: Tape, known: list[Rounding], error: Tensor, energy: float, operand_count: int) -> list[Rounding]:
    """`error` is what the `known` roundings leave, laid out as the tape's result is.

    `energy` is the inner product with it that a rounding has if it explains it all.
    """
    matches = _matches(tape, known, error, max(_SAMPLE, _SAMPLE_IN_ALL // max(operand_count, 1)))
    if not matches:
        return []
    operands = list(matches)
    bias, detail, variance, whole, count = map(torch.stack, zip(*matches.values(), strict=True))
    share, significance = whole / energy, detail / variance.sqrt()
    is_plausible = (share > _SHARES[0]) & (share < _SHARES[1])
    significance = significance.where(is_plausible & (significance > _SIGMAS), torch.nan)
    # A constant has too few values to be significant, but its rounding gives an error of just the right size.
    size_match = -(share - 1).abs().where(is_plausible & (count <= _SAMPLE), torch.nan)
    # A truncation is mostly bias, which can drown its details.
    bias_match = (
        -(bias / energy / _BIAS_SHARE).log().abs().where(_TRUNCATES & (bias / energy > _BIAS_SHARE / 2), torch.nan)
    )
    rankings = (significance, significance.where(_TRUNCATES, torch.nan), size_match, bias_match)
    return list(dict.fromkeys(rounding for scores in rankings for rounding in _best(scores, operands)))
