"""Does `diagnose` pass sound quantisation, and place a planted fault? `python quantisation.py [SEED]`."""

import copy
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from aria_tiny_lab import Verdict, diagnose, record
from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.course.faults import quantised as q
from aria_tiny_lab.course.faults.subjects import TRAINED, subject

ARCHITECTURES = (TRAINED, "starcoder2", "mixtral")
DTYPES = (torch.float32, torch.bfloat16)
_DAMPING = 0.01  # of the Hessian's mean diagonal, as in the GPTQ paper


def by_the_library(model: Model, **arguments: object) -> Model:
    """Rounded by compressed-tensors, whose scales are not the lab's."""
    from compressed_tensors.quantization import QuantizationArgs, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    args = QuantizationArgs(**arguments)
    for weight in q.matrices(model).values():
        rows = weight.view(-1, weight.shape[-1])
        groups = rows.unflatten(-1, (-1, args.group_size or rows.shape[-1]))
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), args)
        rows.copy_(fake_quantize(rows, scale, zero, args))
    return model


def _gptq(layer: nn.Linear, args: tuple[Tensor]) -> None:
    """Round a column at a time, and let the later columns make up for its error (Frantar et al., 2022)."""
    weight, inputs = layer.weight.data.float().clone(), args[0].flatten(0, -2).float()
    hessian = inputs.T @ inputs
    hessian += _DAMPING * hessian.diag().mean() * torch.eye(len(hessian))
    inverse = torch.linalg.cholesky(torch.linalg.inv(hessian.double()), upper=True).float()
    for column in range(weight.shape[1]):
        if column % q.INT4.block[1] == 0:
            group = q.INT4.quantise(weight[:, column : column + q.INT4.block[1]])
        code = q.INT4.nearest_code(weight[:, column, None] / group.scales + group.zeros)
        error = weight[:, column, None] - (code - group.zeros) * group.scales
        weight[:, column:] -= error / inverse[column, column] * inverse[column, column:]
        weight[:, column, None] = (code - group.zeros) * group.scales
    layer.weight.data.copy_(weight)


def by_gptq(model: Model, ids: Tensor) -> Model:
    names = {name.removesuffix(".weight") for name in q.matrices(model)}
    hooks = [module.register_forward_pre_hook(_gptq) for name, module in model.named_modules() if name in names]
    model(ids)
    for hook in hooks:
        hook.remove()
    return model


def sound_ways(ids: Tensor) -> Iterator[tuple[str, int, Callable[[Model], Model]]]:
    """Each with its bits."""
    for grid in (q.INT8, q.INT4, q.FP8, q.FP8_TENSOR, q.FP8_BLOCK):
        yield str(grid), grid.bits, partial(q.quantise, grid=grid)
    yield "compressed-tensors int8", 8, partial(by_the_library, num_bits=8, strategy="channel")
    yield "compressed-tensors int4", 4, partial(by_the_library, num_bits=4, strategy="group", group_size=32)
    yield "compressed-tensors fp8", 8, partial(by_the_library, num_bits=8, strategy="channel", type="float")
    yield "GPTQ int4", 4, partial(by_gptq, ids=ids)


def try_sound(name: str, seed: int, counts: Counter[str]) -> None:
    reference, ids = subject(name, seed)
    for index, (way, bits, quantise) in enumerate(sound_ways(ids)):
        dtype = DTYPES[(index + seed) % len(DTYPES)]
        trace = record(quantise(copy.deepcopy(reference).to(dtype)), ids[:2])
        declared, undeclared = diagnose(reference, trace, quantised=True), diagnose(reference, trace)
        is_right = declared.verdict == Verdict.NOISE and undeclared.verdict == Verdict.PRECISION
        is_right = is_right and undeclared.cause_numbers.get("bits") == bits
        counts.update(["sound"] + ["passed"] * is_right)
        if not is_right:
            print(f"{name}, {way}, {dtype}:\n{declared}\n{undeclared.cause}\n", flush=True)


def try_faults(name: str, seed: int, counts: Counter[str]) -> None:
    reference, ids = subject(name, seed)
    draw = random.Random(f"{name} {seed}")
    for mistake in q.FAULTS:
        weight, dtype = draw.choice(list(q.matrices(reference))), draw.choice(DTYPES)
        candidate = q.quantise_wrongly(copy.deepcopy(reference), mistake, weight).to(dtype)
        report = diagnose(reference, record(candidate, ids[:2]), quantised=True)
        is_placed = report.verdict.is_fault and report.location == weight.rpartition(".")[0]
        is_named = is_placed and report.cause_kind == mistake.cause_kind
        counts.update(["faults"] + ["placed"] * is_placed + ["named"] * is_named)
        if not is_named:
            print(f"{name}, {mistake.make.__name__} in {weight}, {mistake.grid}, {dtype}:\n{report}\n", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    counts: Counter[str] = Counter()
    for name in ARCHITECTURES:
        for attempt in (try_sound, try_faults):
            attempt(name, int(sys.argv[1]) if sys.argv[1:] else 0, counts)
    print(f"sound: {counts['passed']} of {counts['sound']} get both verdicts right")
    print(f"faults: {counts['placed']} of {counts['faults']} placed, {counts['named']} with the right cause")
