"""Name how an engine misread a quantised matrix. A trace has only its outputs, so each guess is run on its input."""

from collections.abc import Iterator

import torch
from torch import Tensor

from aria_tiny_lab.tool.diagnosis import thresholds as t
from aria_tiny_lab.tool.diagnosis.fault import Fault
from aria_tiny_lab.tool.findings import Finding, logic_bug
from aria_tiny_lab.tool.quantisation.declared import Declared, Scheme, marked_on
from aria_tiny_lab.tool.quantisation.formats import AWQ_ORDER
from aria_tiny_lab.tool.quantisation.grid import Grid
from aria_tiny_lab.tool.quantisation.matrix import misplaced

_ORDERS = (AWQ_ORDER, torch.tensor(AWQ_ORDER).argsort().tolist())


def _misreadings(weight: Tensor, grid: Grid) -> Iterator[tuple[Finding, Tensor]]:
    """Each with the matrix that it would give. The scales are found again from the values."""
    rounded = grid.quantise(weight)
    for cause, moved in misplaced(rounded.scales):
        yield cause, weight * rounded.blocks.spread(moved / rounded.scales)
    if grid.kind != "int":
        return
    for steps in (1, -1, 2 ** (grid.bits - 1), -(2 ** (grid.bits - 1))):
        cause = logic_bug("zero point", f"a wrong zero point: every code is read {steps:+} from its own.", steps=steps)
        yield cause, weight + steps * rounded.blocks.spread(rounded.scales)
    for axis, along in ((1, "columns"), (0, "rows")):
        for order in _ORDERS if weight.shape[axis] % len(AWQ_ORDER) == 0 else ():
            moved = torch.arange(weight.shape[axis]).view(-1, len(order))[:, order].flatten()
            sentence = f"a wrong packing order: each {len(order)} {along} come in the order {order}."
            codes = rounded.codes.index_select(axis, moved.to(weight.device))
            yield logic_bug("packing order", sentence), rounded._replace(codes=codes).values()


def misread_matrix(fault: Fault) -> Finding | None:
    """The fault is in the output of one linear layer."""
    schemes = (marked_on(fault.reference) or Declared()).modules
    grid = schemes.get(fault.evidence.point.place, Scheme()).weights
    weight, given = fault.parameter("weight"), fault.module_input
    if grid is None or weight is None or given is None or weight.shape != (fault.exact.shape[-1], given.shape[-1]):
        return None
    fits = [
        (torch.dist(fault.error, fault.scaled(given @ (matrix - weight).T)).nan_to_num(torch.inf).item(), cause)
        for cause, matrix in _misreadings(weight, grid)
    ]
    left, cause = min(fits, key=lambda fit: fit[0])
    return cause if left <= t.MISREADING_LEFT * fault.error.norm() else None
