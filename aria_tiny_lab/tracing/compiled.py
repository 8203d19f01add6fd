"""A compiled graph runs no hooks. So a compiled model is recorded uncompiled, and its graph by its logits alone."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import nn

from aria_tiny_lab.models.checkpoint import Model

COMPILED_LOGITS = "compiled/logits"  # among a trace's attachments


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
