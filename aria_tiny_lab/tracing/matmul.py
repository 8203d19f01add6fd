"""torch can be told, for the whole process, to round the operands of float32 matrix products to TF32 or bfloat16."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

MATMUL_PRECISION = "float32_matmul_precision"  # in a trace's provenance, unless it is FULL
FULL = "highest"


def matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # torch refuses to answer when the precision was lowered for one backend alone
        return "high"


@contextmanager
def full_float32_products() -> Iterator[None]:
    with ExitStack() as undo:
        if (precision := matmul_precision()) != FULL:
            for backend in (torch.backends.cuda, torch.backends.mkldnn):
                if setting := getattr(getattr(backend, "matmul", None), "fp32_precision", None):  # from torch 2.9 on
                    undo.callback(setattr, backend.matmul, "fp32_precision", setting)
            undo.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision(FULL)
        yield
