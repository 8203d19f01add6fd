"""What the lab adds to a vLLM worker: ways to watch it, and switches for the two incidents.

`Probe` goes in front of vLLM's worker class, and its `lab_` methods are reached through `collective_rpc`.
"""

import os
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from aria_tiny_lab.kernels.rms_norm import get_kernel
from aria_tiny_lab.parallel.collectives import Log
from aria_tiny_lab.tracing.recorder import Recorder
from aria_tiny_lab.tracing.trace import Trace

PLACE, FIXED = "ARIA_LAB_PLACE", "ARIA_LAB_FIXED"  # the ranks' shared folder; whether to start with the fix
_OWN_PROVIDERS = {"aiter": "aiter", "vllm": "vllm_c"}


def is_vllms_aria_block(module: Any) -> bool:
    """transformers has a class of the same name. vLLM's Transformers backend runs that one, and wires it rightly."""
    return (type(module).__module__, type(module).__name__) == ("vllm.model_executor.models.aria", "AriaTextMoELayer")


def _logged(log: Log, names: dict[int, str], op: str, collective: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def logged(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        frame: Any = sys._getframe(1)
        while frame.f_globals["__name__"].startswith("vllm.distributed"):
            frame = frame.f_back
        caller = frame.f_locals.get("self")
        module = names.get(id(caller)) or getattr(caller, "layer_name", None) or type(caller).__name__
        log.add(op, module, tensor.numel(), frame.f_code.co_qualname)
        return collective(tensor, *args, **kwargs)

    return logged


class Probe:
    rank: int
    get_model: Callable[[], Any]

    def __init__(self, vllm_config: Any, **settings: Any) -> None:
        if PLACE in os.environ:  # meet through a file: torch's TCP store would listen on every interface
            settings["distributed_init_method"] = f"file://{os.environ[PLACE]}/store"
        self._eager = vllm_config.model_config.enforce_eager
        self._norm_calls: Counter[str] = Counter()
        super().__init__(vllm_config, **settings)  # type: ignore[call-arg]

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        from vllm.distributed import get_tp_group

        super().load_model(*args, **kwargs)  # type: ignore[misc]
        blocks = filter(is_vllms_aria_block, self.get_model().modules())
        self._reduced_twice = [b.shared_experts.down_proj for b in blocks if b.shared_experts.down_proj.reduce_results]
        self.lab_set_fixed(os.environ.get(FIXED) == "1")
        group = get_tp_group()
        if PLACE in os.environ and self._eager and group.world_size > 1:
            log = Log(Path(os.environ[PLACE]), self.rank)
            names = {id(module): name for name, module in self.get_model().named_modules()}
            for op in ("all_reduce", "all_gather"):
                setattr(group, op, _logged(log, names, op, getattr(group, op)))

    def lab_set_fixed(self, fixed: bool) -> bool:
        """Upstream's fix, on the live model. It only ever undoes itself, so a vLLM without the bug never gains it."""
        for down_proj in self._reduced_twice:
            down_proj.reduce_results = not fixed
        return bool(self._reduced_twice)

    def lab_set_norms(self, plain: str, fused: str) -> None:
        """Choose both norm kernels through vLLM's own dispatch."""
        from vllm import ir

        self._norm_calls.clear()
        for op, name in ((ir.ops.rms_norm, plain), (ir.ops.fused_add_rms_norm, fused)):
            kernel, provider = get_kernel(name), _OWN_PROVIDERS.get(name, f"lab_{name}".replace("-", "_"))
            if name not in _OWN_PROVIDERS and provider not in op.impls:
                op.register_impl(provider)(
                    self._counted(name, kernel.fused_add if op.name != "rms_norm" else kernel, op)
                )
            if not op.impls[provider].supported:
                raise RuntimeError(f"vLLM cannot use its {provider} implementation of {op.name} here.")
            op.set_default([provider, "native"])

    def _counted(self, name: str, kernel: Callable[..., Any], op: Any) -> Callable[..., Any]:
        # vLLM requires the very signatures of its own definitions.
        def plain(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None) -> Tensor:
            self._norm_calls[f"plain {name}"] += 1
            return kernel(x, weight, epsilon)

        def fused(
            x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
        ) -> tuple[Tensor, Tensor]:
            self._norm_calls[f"fused {name}"] += 1
            return kernel(x, x_residual, weight, epsilon)

        return plain if op.name == "rms_norm" else fused

    def lab_apply(self, function: Callable[[Any], Any]) -> Any:
        return function(self.get_model())

    def lab_norm_calls(self) -> dict[str, int]:
        return dict(self._norm_calls)

    def lab_class(self) -> str:
        kind = type(self.get_model())
        return f"{kind.__module__}.{kind.__name__}"

    def lab_watch(self, modules: bool) -> None:
        """Keep the logits of the next request, and with `modules` everything that a trace needs."""
        model, self._watch = self.get_model(), ExitStack()
        self._logits: list[Tensor] = []
        compute_logits = model.compute_logits

        def keep_logits(*args: Any, **kwargs: Any) -> Tensor | None:
            logits = compute_logits(*args, **kwargs)
            if logits is not None and self.rank == 0:
                self._logits.append(logits.to("cpu", copy=True))
            return logits

        self._watch.enter_context(patch.object(model, "compute_logits", keep_logits))
        if modules:
            self._recorder = recorder = self._watch.enter_context(Recorder(model, by_role=True))
            forward = model.forward

            def one_pass(*args: Any, **kwargs: Any) -> Tensor:
                hidden = forward(*args, **kwargs)
                recorder.end_step(hidden[None, :, :1])  # the logits come later, and `lab_trace` puts them in
                return hidden

            # Not a hook: a class that vLLM can compile has its own __call__, which skips them.
            self._watch.enter_context(patch.object(model, "forward", one_pass))

    def _all_logits(self, prompt: int) -> Tensor:
        """vLLM computes the prompt's last row first, then the prompt's other rows, then a row for each decode step."""
        self._watch.close()
        last, rest = self._logits[0], torch.cat(self._logits[1:])
        decoded = len(self._logits) - 2
        return torch.cat([rest[: prompt - 1], last, rest[len(rest) - decoded :]])

    def lab_logits(self, prompt: int) -> np.ndarray | None:
        if self.rank:
            self._watch.close()
            return None
        return self._all_logits(prompt)[: prompt - 1].float().numpy()

    def lab_trace(self, ids: list[int], prompt: int, model: dict[str, Any], dtype: str) -> Trace:
        self._watch.close()
        batch = torch.tensor([ids], device=next(self.get_model().parameters()).device)
        trace = self._recorder.trace(batch, model, getattr(torch, dtype), engine="vllm", vllm_class=self.lab_class())
        del trace._tensors["logits"]
        if self.rank == 0:
            trace._tensors["logits"] = self._all_logits(prompt)[None]
        return trace
