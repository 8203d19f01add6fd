"""The lab's own engine: `parallel.aria` on real processes."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from aria_tiny_lab.engines.base import Engine, Running
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.models.aria_layout import check_weights
from aria_tiny_lab.models.checkpoint import Checkpoint
from aria_tiny_lab.parallel import capacity
from aria_tiny_lab.parallel.aria import Aria, KVCache, Shape
from aria_tiny_lab.parallel.collectives import Group, Place
from aria_tiny_lab.parallel.ranks import Host
from aria_tiny_lab.parallel.weights import Weights
from aria_tiny_lab.tracing.recorder import Recorder
from aria_tiny_lab.tracing.trace import Trace, identity


class LabWorker:
    def __init__(
        self,
        rank: int,
        place: Place,
        device: str,
        folder: Path,
        dtype: torch.dtype,
        shape: Shape,
        config: dict[str, Any],
    ) -> None:
        torch.set_grad_enabled(False)
        self.group, self.config = Group(rank, place, device), config
        self.model = Aria(Weights(folder, dtype, self.group.device), self.group, shape)

    def set_fixed(self, fixed: bool) -> bool:
        self.model.set_fixed(fixed)
        return True

    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        longest = max(map(len, prompts))
        padded = torch.tensor([[-1] * (longest - len(p)) + p for p in prompts], device=self.group.device)
        ids, real, chosen = padded.clamp_min(0), padded >= 0, []
        cache: KVCache = {}
        for _ in range(new_tokens):
            ids = self.model.lm_head(self.model(ids, real, cache)[:, -1:]).argmax(-1)
            real = F.pad(real, (0, 1), value=True)
            chosen.append(ids)
        return torch.cat(chosen, 1).tolist()

    def logits(self, ids: list[int]) -> np.ndarray | None:
        batch = torch.tensor([ids[:-1]], device=self.group.device)
        logits = self.model.lm_head(self.model(batch, batch >= 0, {}))
        return logits[0].float().cpu().numpy() if self.group.rank == 0 else None

    def trace(self, ids: list[int], decode_steps: int) -> list[Trace]:
        whole = new = torch.tensor([ids], device=self.group.device)
        cache: KVCache = {}
        with Recorder(self.model, by_role=True) as recorder:
            for step in range(decode_steps + 1):
                whole = torch.cat([whole, new], 1) if step else whole
                logits = self.model.lm_head(self.model(new, whole >= 0, cache))
                recorder.end_step(logits)
                new = logits[:, -1:].argmax(-1)
        return [recorder.trace(whole, self.config, logits.dtype, engine="lab")]


class LabEngine(Engine[Running]):
    name = "lab"
    running = Running

    def sizes(self, checkpoint: Checkpoint) -> list[int]:
        config, kind = checkpoint.text_config, checkpoint.config.model_type
        if kind != "aria":
            raise LabError(f"The lab's engine runs Aria alone, and {checkpoint.name} is {kind}. Use --engine vllm.")
        plain_rope = config.rope_parameters["rope_type"] == "default"
        if not plain_rope or config.attention_bias or config.mlp_bias or config.hidden_act != "silu":
            raise LabError("The lab's engine has no biases, rope scaling or activation but SiLU. Use --engine vllm.")
        return capacity.dividing_sizes(config, also=(config.vocab_size,))

    def require_fit(self, checkpoint: Checkpoint, tp: int, dtype: torch.dtype, tokens: int) -> None:
        self.require_division(checkpoint, tp)
        check_weights(checkpoint)
        logits = 4 * tokens * checkpoint.text_config.vocab_size
        weights = checkpoint.parameters * dtype.itemsize
        capacity.require_memory(checkpoint.name, tp, self.device(tp), weights + 5 * logits, 2 * logits + 2**27)

    def _new_host(self, device: str, environment: dict[str, str]) -> Host:
        self.kernels["torch"] = "real"
        return Host([__name__], environment)

    def _plan(self, checkpoint: Checkpoint, tp: int, dtype: torch.dtype, tokens: int) -> tuple[Any, ...]:
        c = checkpoint.text_config
        theta = c.rope_parameters["rope_theta"]
        shape = Shape(c.num_hidden_layers, c.num_key_value_heads, c.head_dim, c.moe_topk, c.rms_norm_eps, theta)
        return tp, LabWorker, self.device(tp), checkpoint.folder, dtype, shape, identity(checkpoint.config)
