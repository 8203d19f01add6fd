"""What the lab adds to a vLLM worker, to watch it and to read what it chose for itself. This has not run on a GPU.

`Probe` goes in front of vLLM's worker class, and its `lab_` methods are reached through `collective_rpc`.
"""

import os
import pkgutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.traces.engine_recorder import EngineRecorder
from aria_tiny_lab.core.traces.sites import Site, inner_label, within_a_layer
from aria_tiny_lab.core.workload import Request
from aria_tiny_lab.vllm_engine import compat, crashes
from aria_tiny_lab.vllm_engine.compat import Vllm
from aria_tiny_lab.vllm_engine.cpu import ledger

_SCALES = ("weight_scale_inv", "weight_scale", "w13_weight_scale_inv", "w13_weight_scale")
_WAY_TO_THE_INPUTS_CAST = ("quant_method", "scheme", "fp8_linear", "fallback", "quant_fp8")
_SECTIONS = ("scheduler_config", "cache_config", "parallel_config", "model_config")

RENDEZVOUS = "ARIA_LAB_RENDEZVOUS"  # the ranks' shared folder
STORE = "ARIA_LAB_STORE"  # the file through which separately started ranks meet
ON_LOAD = "ARIA_LAB_ON_LOAD"  # "module:function", for a server, whose model cannot be reached later


def attention_backends(model: nn.Module) -> list[str]:
    """By vLLM's own names, such as FLASH_ATTN. A recurrent layer has a backend too."""
    layers: list[Vllm] = [module for module in model.modules() if hasattr(module, "get_attn_backend")]
    return sorted({layer.get_attn_backend().get_name() for layer in layers})


def model_runner(worker: Vllm) -> str:
    """vLLM has two, V1 and V2, and chooses by the model and the settings."""
    return "V2" if hasattr(worker.model_runner, "prepare_inputs") else "V1"


def switched_off(config: Vllm) -> list[str]:
    """The settings that are False in the end. vLLM turns some off with no more than a line in its log."""
    sections = [vars(getattr(config, name)) for name in _SECTIONS]
    return sorted({name for section in sections for name, value in section.items() if value is False})


def _are_powers_of_two(scales: Tensor) -> bool:
    """On Blackwell, DeepGEMM keeps only their exponents, packed into integers."""
    return not scales.is_floating_point() or bool((torch.frexp(scales.float()).mantissa == 0.5).all())


def _casts_inputs_so(module: Vllm) -> bool:
    """Whether a product's inputs get scales that are powers of two. Routed experts follow a global switch."""
    if hasattr(module, "w13_weight"):
        from vllm.utils import deep_gemm

        return bool(deep_gemm.is_deep_gemm_e8m0_used())
    holders = [module]
    for name in _WAY_TO_THE_INPUTS_CAST:
        holders += [getattr(holder, name) for holder in holders if hasattr(holder, name)]
    return any(getattr(holder, "use_ue8m0", False) for holder in holders)


def _scaled_products(block: nn.Module) -> Iterator[tuple[str, nn.Module, Tensor]]:
    """Those that have a scale for each block of weights, and not one for each row."""
    for path, module in block.named_modules():
        scales = next((getattr(module, name) for name in _SCALES if getattr(module, name, None) is not None), None)
        if scales is not None and scales.dim() > 1 and getattr(module, "weight_block_size", None):
            yield path, module, scales


def power_of_two_scales(model: nn.Module, blocks: list[Site]) -> dict[str, dict[str, bool]]:
    """For each block-fp8 product, whether the scales of its weights and of its inputs are powers of two.

    On Hopper and later, vLLM rounds a checkpoint's weights again to get such scales, wherever DeepGEMM runs.
    """
    found = {}
    for block in blocks:
        for path, module, scales in _scaled_products(model.get_submodule(block.module)):
            label = inner_label(block, "experts" if hasattr(module, "w13_weight") else path)
            found[within_a_layer(label)] = {"weights": _are_powers_of_two(scales), "inputs": _casts_inputs_so(module)}
    return found


class Probe:
    rank: int
    get_model: Callable[[], Model]

    def __init__(self, vllm_config: compat.Vllm, **settings: object) -> None:
        if RENDEZVOUS in os.environ:  # meet through a file: torch's TCP store would listen on every interface
            settings["distributed_init_method"] = f"file://{os.environ[RENDEZVOUS]}/store"
            crashes.keep_logged_errors(Path(os.environ[RENDEZVOUS]))  # a GPU's worker is not forked from the server
        if STORE in os.environ:
            settings["distributed_init_method"] = f"file://{os.path.abspath(os.environ[STORE])}"
        self._vllm_config, self._model_config = vllm_config, vllm_config.model_config
        self._watching = ExitStack()
        super().__init__(vllm_config, **settings)  # type: ignore[call-arg]

    def load_model(self, *args: object, **kwargs: object) -> None:
        super().load_model(*args, **kwargs)  # type: ignore[misc]
        if os.environ.get(ON_LOAD):
            pkgutil.resolve_name(os.environ[ON_LOAD])(self.get_model())
        if RENDEZVOUS in os.environ and self._model_config.enforce_eager:
            compat.log_collectives(self.get_model(), Path(os.environ[RENDEZVOUS]), self.rank)

    def _after_each_step(self, observe: Callable[[compat.Step, Tensor | None, int], None]) -> None:
        """`observe` gets the step, the logits of all its rows, and the number of rows with any padding.

        vLLM computes logits only for the rows that it samples from, so here its model is asked for all of them.
        """
        model = self.get_model()
        forward, current_step = model.forward, self._watching.enter_context(compat.reading_steps(self))

        def observed_forward(*args: object, **kwargs: object) -> Tensor:
            hidden = forward(*args, **kwargs)
            if isinstance(hidden, Tensor):
                observe(current_step(), compat.all_logits(model, hidden.clone()), len(hidden))
            else:  # a pipeline stage before the last
                observe(current_step(), None, len(hidden["hidden_states"]))
            return hidden

        # Not a hook: a class that vLLM can compile has its own __call__, which skips them.
        self._watching.enter_context(patch.object(model, "forward", observed_forward))

    def lab_watch_logits(self) -> None:
        self._logits: dict[tuple[str, int], Tensor] = {}  # by request and position, which a preemption repeats

        def keep(step: compat.Step, logits: Tensor | None, _: int) -> None:
            if logits is not None and self.rank == 0:
                places = zip(step.request_ids, step.positions.tolist(), strict=True)
                self._logits.update(zip(places, logits.float().cpu(), strict=False))

        self._after_each_step(keep)

    def lab_logits(self, lengths: dict[str, int]) -> list[np.ndarray]:
        """For each of those requests. Only the first rank has any."""
        self._watching.close()
        rows, self._logits = self._logits, {}
        if not rows:
            return []
        return [torch.stack([rows[name, at] for at in range(length)]).numpy() for name, length in lengths.items()]

    def _steer(self, drafter: Vllm, hooks: ExitStack, allowed: list[int] | None) -> None:
        """A drafter may share the model's embedding, so the hooks are off while it runs.

        If only some tokens are `allowed`, its drafts become a random pick of those, or none would ever be accepted.
        """
        propose, generator = drafter.propose, torch.Generator().manual_seed(0)

        def steered(*args: object, **kwargs: object) -> object:
            hooks.close()
            drafts = propose(*args, **kwargs)
            hooks.enter_context(self._recorder)
            if allowed and isinstance(drafts, Tensor):
                drafts.copy_(torch.tensor(allowed)[torch.randint(len(allowed), drafts.shape, generator=generator)])
            return drafts

        self._watching.enter_context(patch.object(drafter, "propose", steered))

    def lab_start_recording(self, identity: dict[str, object], has_images: bool, allowed: list[int] | None) -> None:
        ledger.clear()
        self._stage, rank = compat.place_of_worker()
        hooks = self._watching.enter_context(ExitStack())
        self._recorder = hooks.enter_context(EngineRecorder(self.get_model(), identity, rank, has_images))
        if drafter := compat.drafter_with_weights(self):
            self._steer(drafter, hooks, allowed)
        self._seen: set[str] = set()  # requests, which are named by their numbers

        def end_step(step: compat.Step, logits: Tensor | None, padded_rows: int) -> None:
            self._seen.update(step.request_ids)
            self._recorder.end_step(torch.tensor(list(map(int, step.request_ids))), step.positions, logits, padded_rows)

        self._after_each_step(end_step)

    def lab_end_recording(self, requests: dict[str, tuple[list[int], Request]]) -> bytes:
        """This rank's trace file, as bytes since the rank may be on another machine."""
        self._watching.close()
        if requests.keys() != self._seen:
            raise RuntimeError("Not every request passed the hooks. They need enforce_eager, which is the default.")
        kind = type(self.get_model())
        about = {"engine": "vllm", "vllm_class": f"{kind.__module__}.{kind.__name__}", "stage": self._stage}
        about |= {
            "attention_backends": attention_backends(self.get_model()),
            "model_runner": model_runner(self),
            "switched_off": switched_off(self._vllm_config),
            "power_of_two_scales": power_of_two_scales(self.get_model(), self._recorder.blocks),
        }
        trace = self._recorder.trace(list(requests.values()), self._model_config.dtype, **about, **ledger.entries())
        trace.provenance["versions"]["vllm"] = compat.version()
        with tempfile.TemporaryDirectory() as folder:
            trace.save(Path(folder, "trace"))
            return Path(folder, "trace").read_bytes()
