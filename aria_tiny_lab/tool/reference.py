"""A reference that is read a layer at a time: its weights stay in their files, and are let go after each use.

Weights keep the dtype that they are stored in, since a replay casts each one at the op that uses it. Those that
transformers rearranges as it loads them, such as stacked experts, go through a temporary file in the cache.

accelerate's offloading cannot do this job. It leaves a weight with no data except while its module runs, and a
diagnosis reads weights at other times too. With SmolLM2's layers offloaded, `diagnose` fails on the first such read.
"""

import ctypes
import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors import safe_open
from torch import nn

from aria_tiny_lab.core.files import cache_dir
from aria_tiny_lab.core.models import hub
from aria_tiny_lab.core.models.checkpoint import Checkpoint, Model, model_class
from aria_tiny_lab.core.models.parts import layer_list
from aria_tiny_lab.core.processes.capacity import free_memory, require_memory

_REPLAY_OVERHEAD, _REPLAY_BYTES = 1.2, 2**29  # what a replay takes besides the weights
_STORED = {"BF16": torch.bfloat16, "F16": torch.float16}


class _Files:
    """The mappings that weights are views of."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.names = tuple(str(file.resolve()) for file in hub.weight_files(checkpoint.folder))
        self.spilt: dict[int, torch.UntypedStorage] = {}  # by address
        self.madvise = ctypes.CDLL(None).madvise
        self.others: list[range] = []  # of models that the caller loaded from these files, and may have changed
        self.others += self._mappings()

    def _mappings(self) -> list[range]:
        """Read afresh each time: an address that a closed file gave up may hold anything by now."""
        found = [range(address, address + storage.nbytes()) for address, storage in self.spilt.items()]
        with suppress(FileNotFoundError):  # off Linux, every weight goes through a temporary file
            for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
                if line.endswith(self.names):
                    start, end = line.partition(" ")[0].split("-")
                    found.append(range(int(start, 16), int(end, 16)))
        return [mapping for mapping in found if mapping not in self.others]

    def _spill(self, parameter: nn.Parameter) -> None:
        with tempfile.NamedTemporaryFile(dir=cache_dir("scratch")) as file:  # the mapping outlives its name
            parameter.detach().contiguous().view(-1).view(torch.uint8).numpy().tofile(file)
            file.flush()
            mapped = torch.from_file(file.name, size=parameter.numel(), dtype=parameter.dtype)
        parameter.data = mapped.view(parameter.shape)
        self.spilt[mapped.data_ptr()] = mapped.untyped_storage()

    def adopt(self, _: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is None or parameter.is_meta or parameter.dim() < 2 or not parameter.numel():
            return
        if not any(parameter.data_ptr() in mapping for mapping in self._mappings()):
            self._spill(parameter)
        self.let_go()

    def let_go(self, *_: object) -> None:
        """The pages leave this process. They are read again when they are next used."""
        for mapping in self._mappings():
            self.madvise(ctypes.c_void_p(mapping.start), ctypes.c_size_t(len(mapping)), mmap.MADV_DONTNEED)


def _loading_dtype(checkpoint: Checkpoint, wanted: torch.dtype) -> torch.dtype:
    """That of the files, if they have only one and it is narrower."""
    stored = set()
    for file in hub.weight_files(checkpoint.folder):
        with safe_open(file, "pt") as opened:
            stored |= {opened.get_slice(name).get_dtype() for name in list(opened.keys())}
    return _STORED.get(stored.pop(), wanted) if len(stored) == 1 and wanted == torch.float32 else wanted


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    def to_meta(_: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        return None if parameter is None else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def _compute_buffers_in(model: Model, dtype: torch.dtype) -> None:
    """Constants such as an embedding's scale are made in the dtype of loading, and would keep its rounding."""
    with _parameters_on_meta():
        empty = model_class(model.config)._from_config(model.config, dtype=dtype)
    for name, module in empty.named_modules():
        for buffer in module._non_persistent_buffers_set:
            setattr(model.get_submodule(name), buffer, getattr(module, buffer))


def load_mapped(checkpoint: Checkpoint, dtype: torch.dtype) -> Model:
    """For `diagnose` alone: nothing may write to its weights."""
    checkpoint.shapes  # noqa: B018, which names a damaged file
    files, loading = _Files(checkpoint), _loading_dtype(checkpoint, dtype)
    one_at_a_time = patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")
    with one_at_a_time, nn.modules.module.register_module_parameter_registration_hook(files.adopt):
        model = checkpoint.load(loading, attn_implementation="eager")
    if loading != dtype:
        _compute_buffers_in(model, dtype)
    for module in (model, *layer_list(model)[1]):
        module.register_forward_hook(files.let_go)
    return model


def require_room_for(checkpoint: Checkpoint, dtype: torch.dtype) -> None:
    needed = _REPLAY_OVERHEAD * checkpoint.parameters * dtype.itemsize
    require_memory(checkpoint.label, 1, "cpu", needed, 0, "Serve it elsewhere, and give that address.")


def load_reference(checkpoint: Checkpoint, dtype: torch.dtype) -> Model:
    """The whole model if it fits in memory beside a replay, and otherwise one that stays in its files."""
    if _REPLAY_OVERHEAD * checkpoint.parameters * dtype.itemsize + _REPLAY_BYTES < free_memory():
        return checkpoint.load(dtype, attn_implementation="eager")
    return load_mapped(checkpoint, dtype)
