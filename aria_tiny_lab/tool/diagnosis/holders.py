"""Find which of a port's modules hold each matrix of the reference, from the edges in the port's trace."""

import torch
from torch import Tensor, nn

from aria_tiny_lab.core.traces.edges import edge, edges_by_module, row_hashes
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.tool.diagnosis import thresholds as t


def matrix_of(module: nn.Module) -> Tensor | None:
    """[outputs, inputs]. GPT-2's Conv1D stores it the other way round."""
    weight = getattr(module, "weight", None)
    if not isinstance(weight, Tensor) or weight.dim() != 2:
        return None
    return weight.T if type(module).__name__ == "Conv1D" else weight


class Holders:
    def __init__(self, matrices: dict[str, Tensor], trace: Trace) -> None:
        self.in_port = edges_by_module(trace.attachments)
        self._in_reference = {name: edge(matrix) for name, matrix in matrices.items()}
        self.of: dict[str, set[str]] = {name: set() for name in matrices}
        spread = torch.linspace(0, 1, t.PROBED_ROWS)
        probes = torch.stack([rows[(spread * (len(rows) - 1)).long()].float() for rows in self._in_reference.values()])
        for module, edges in self.in_port.items():
            found = [torch.isin(row_hashes(probes, rows.dtype), row_hashes(rows, rows.dtype)) for rows in edges]
            for name, count in zip(matrices, torch.stack(found).any(0).sum(1).tolist(), strict=True):
                if count >= t.FOUND_ROWS:
                    self.of[name].add(module)

    def columns(self, name: str, module: str, width: int) -> Tensor | None:
        """Where each output of the reference's matrix lies among the `width` outputs of a plain linear module."""
        edges = self.in_port[module]
        for rows in [rows for rows in edges if len(rows) == width and len(edges) == 2]:
            wanted = row_hashes(self._in_reference[name], rows.dtype)
            hashes, order = row_hashes(rows, rows.dtype).sort()
            places = torch.searchsorted(hashes, wanted).clamp_max(width - 1)
            if torch.equal(hashes[places], wanted):
                return order[places]
        return None
