"""One rounding inside a module, and running the module's tape under some of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aria_tiny_lab.tool.diagnosis.formats import INT8, Format, Mode
from aria_tiny_lab.tool.diagnosis.tape import Operand, Step, Tape

_PRODUCT_OUTPUTS = 2048  # adding terms one by one is slow, and this many outputs are enough to recognise the error
Control = Callable[[Tensor, Format], Tensor]  # changes a value in another way than rounding it to the format does


class Rounding(NamedTuple):
    format: Format  # with its mode
    where: Operand
    block: int = 0  # if given, what is rounded is the sum of each block of the operation's terms,
    is_running: bool = False  # and perhaps the running total of those sums too


class Rounded(NamedTuple):
    """What a finding keeps of a rounding, once the tape is gone."""

    format: Format
    operation: str
    argument: int | str


def terms_of(step: Step, arguments: dict[int | str, Any]) -> int:
    """How many terms each output of the step adds up, if it is a product or a sum along the last axis. Otherwise 0."""
    is_sum = step.operation in ("sum", "mean") and arguments.get(1, arguments.get("dim")) == -1
    return arguments[0].shape[-1] if is_sum or step.operation == "linear" else 0


def _total(partial_sums: Tensor, rounding: Rounding) -> Tensor:
    """Along the last axis. A running total is kept in one of torch's own dtypes."""
    if not rounding.is_running:
        return rounding.format.round(partial_sums).sum(-1)
    dtype = getattr(torch, rounding.format.name)
    total = torch.zeros_like(partial_sums[..., 0], dtype=dtype)
    for partial_sum in partial_sums.to(dtype).movedim(-1, 0).contiguous():
        total += partial_sum
    return total.float()


def _in_blocks(values: Tensor, block: int) -> Tensor:
    return F.pad(values.float(), (0, -values.shape[-1] % block)).unflatten(-1, (-1, block))


def _coarse_sum(step: Step, arguments: dict[int | str, Any], rounding: Rounding, result: Tensor) -> Tensor:
    """`result` is the step's own."""
    given = _in_blocks(arguments[0], rounding.block)
    if step.operation != "linear":
        total = _total(given.sum(-1), rounding)
        total = total / arguments[0].shape[-1] if step.operation == "mean" else total
        return total.view(result.shape).to(result.dtype)
    weight, bias = arguments[1][:_PRODUCT_OUTPUTS], arguments.get(2)
    given = given.flatten(0, -3)[: _PRODUCT_OUTPUTS // len(weight)]
    total = _total(torch.einsum("tbk,obk->tob", given, _in_blocks(weight, rounding.block)), rounding)
    rows = result.reshape(-1, result.shape[-1]).clone()
    rows[: len(given), : len(weight)] = total if bias is None else total + bias[: len(weight)]
    return rows.view(result.shape)


def on_other_levels(shift: float) -> Control:
    """The same format under a slightly different scale. Its error has the same size and bias, and other details."""

    def control(value: Tensor, format: Format) -> Tensor:
        is_fine_integer = (
            format.sharing and format.bits >= INT8.bits
        )  # its error grows with the shift, so keep that small
        return replace(format, scale=format.scale * shift ** (1 / 4 if is_fine_integer else 1)).round(value)

    return control


def as_a_gain(times: float) -> Control:
    """What a bug gives that is easily taken for truncation: a gain just under 1, followed by a sound cast."""

    def control(value: Tensor, format: Format) -> Tensor:
        exact = value.to(torch.promote_types(value.dtype, torch.float32))
        error = (format.round(value) - exact).nan_to_num(0, 0, 0)
        changed = torch.where(error == 0, 0, exact)
        gain = ((error * changed).sum() / changed.square().sum()).nan_to_num(0)
        return replace(format, mode=Mode.NEAREST).round(exact + times * gain * changed).to(value.dtype)

    return control


def run_rounded(
    tape: Tape, roundings: Sequence[Rounding], controlled: Sequence[Rounding] = (), control: Control | None = None
) -> Tensor:
    """The `control` stands in for those of the roundings that are `controlled`."""
    operands = {each.where: each for each in roundings if not each.block}
    sums = {each.where.call_stack: each for each in roundings if each.block}

    def change(operand: Operand, _: Step, value: Tensor | float) -> Tensor | float:
        if operand not in operands:
            return value
        format = operands[operand].format
        if not isinstance(value, Tensor):
            return format.round(torch.tensor(value, dtype=torch.float64)).item()
        return control(value, format) if control and operands[operand] in controlled else format.round(value)

    def compute(step: Step, arguments: dict[int | str, Any]) -> Any:
        if step.call_stack not in sums:
            return step.call(arguments)
        result = tape.kept[step] if step in tape.kept else step.call(arguments)
        return _coarse_sum(step, arguments, sums[step.call_stack], result)

    return tape.run(change, compute, only={each.where.call_stack for each in roundings})
