"""A matrix's *edge* is the first few values of each of its rows. It finds those rows again, fused or permuted.

A port's trace holds the edges of its matrices among its attachments, since their names mean nothing to the reference.
"""

from collections import defaultdict

import torch
from torch import Tensor, nn

from aria_tiny_lab.core.traces.rows import copy_of

_OF_ROWS, _OF_COLUMNS = "rows of/", "columns of/"  # how the names of the attachments start
_WIDTH = 4  # Four bfloat16 values hold about 40 bits, so two rows of a model hardly ever share them by chance.
_HASH_FACTOR = 1_000_003


def edge(matrix: Tensor) -> Tensor:
    return copy_of(matrix[:, :_WIDTH])


def edges_of(model: nn.Module) -> dict[str, Tensor]:
    """A port may store a matrix transposed, so both of its edges are kept."""
    buffers = [(name, tensor) for name, tensor in model.named_buffers() if tensor.dim() == 2]
    edges = {}
    for name, tensor in [*model.named_parameters(remove_duplicate=False), *buffers]:
        if tensor.is_floating_point() and tensor.squeeze().dim() > 1:
            matrix = tensor.squeeze().flatten(0, -2)
            edges[_OF_ROWS + name] = edge(matrix)
            edges[_OF_COLUMNS + name] = edge(matrix.T)
    return edges


def edges_by_module(attachments: dict[str, Tensor]) -> dict[str, list[Tensor]]:
    """For each module that has a matrix of its own, the edge of its rows and then the edge of its columns."""
    edges = defaultdict(list)
    for name, tensor in attachments.items():
        if name.startswith((_OF_ROWS, _OF_COLUMNS)):
            edges[name.partition("/")[2].rpartition(".")[0]].append(tensor)
    return dict(edges)


def row_hashes(rows: Tensor, stored: torch.dtype) -> Tensor:
    """One integer for each row of an edge, after it is rounded to the dtype that the port stores it in."""
    hashes = torch.zeros(rows.shape[:-1], dtype=torch.long)
    for column in rows.to(stored).float().view(torch.int32).unbind(-1):
        hashes = hashes * _HASH_FACTOR + column
    return hashes
