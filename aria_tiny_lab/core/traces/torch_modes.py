"""Two settings of torch that change what a model computes: compilation, and the precision of float32 products."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import nn

from aria_tiny_lab.core.models.checkpoint import Model

COMPILED_LOGITS = "compiled/logits"  # among a trace's attachments

MATMUL_PRECISION = "float32_matmul_precision"  # in a trace's provenance, unless it is FULL
FULL = "highest"


def original_of(model: Model) -> Model:
    """`torch.compile(module)` returns a wrapper around it."""
    return getattr(model, "_orig_mod", model)


def is_compiled(model: Model) -> bool:
    """By `module.compile()`, or by `torch.compile` of a module or of its forward method."""
    return any(
        module._compiled_call_impl or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
        for module in model.modules()
    )


@contextmanager
def uncompiled(model: nn.Module) -> Iterator[None]:
    """While it is open, the model runs eagerly, and its modules have their own names."""
    with ExitStack() as undo:
        if is_compiled(model):
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            for parent in list(model.modules()):
                originals = {name: original_of(child) for name, child in parent._modules.items()}
                undo.enter_context(patch.dict(parent._modules, originals))
        yield


def matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # torch refuses to answer when the precision was lowered for one backend alone
        return "high"


def matmul_setting() -> dict[str, str]:
    """What to add to the provenance of a trace that is being recorded."""
    precision = matmul_precision()
    return {} if precision == FULL else {MATMUL_PRECISION: precision}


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
