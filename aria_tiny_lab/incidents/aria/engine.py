"""The lab's own engine: the sharded Aria on real processes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.checkpoint import Checkpoint
from aria_tiny_lab.core.processes import capacity
from aria_tiny_lab.core.processes.engine import Engine, LiveEngine, RunConfig, save_logits
from aria_tiny_lab.core.processes.group import Group
from aria_tiny_lab.core.processes.ranks import Host, Ranks
from aria_tiny_lab.core.processes.rendezvous import Rendezvous
from aria_tiny_lab.core.traces.contents import identity
from aria_tiny_lab.core.traces.engine_recorder import EngineRecorder
from aria_tiny_lab.core.workload import Workload
from aria_tiny_lab.incidents.aria.sharded import Aria, KVCache, Shape
from aria_tiny_lab.incidents.aria.weights import Weights, check_weights

_PADDING = -1
_LOGITS_IN_CALLER, _LOGITS_IN_RANK = 5, 2  # copies
_RANK_BYTES = 2**27


class LabWorker:
    def __init__(
        self,
        rank: int,
        rendezvous: Rendezvous,
        device: str,
        folder: Path,
        dtype: torch.dtype,
        shape: Shape,
        identity: dict[str, object],
    ) -> None:
        torch.set_grad_enabled(False)
        self.group = Group(rank, rendezvous, device)
        self.model = Aria(Weights(folder, dtype, self.group.device), self.group, shape)
        self.dtype, self.identity, self.rendezvous = dtype, identity, rendezvous

    def apply(self, function: Callable[[Aria], object]) -> object:
        return function(self.model)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        longest = max(map(len, prompts))
        padded = torch.tensor([[_PADDING] * (longest - len(ids)) + ids for ids in prompts], device=self.group.device)
        ids, real, chosen = padded.clamp_min(0), padded != _PADDING, []
        cache: KVCache = {}
        for _ in range(new_tokens):
            ids = self.model.lm_head(self.model(ids, real, cache)[:, -1:]).argmax(-1)
            real = F.pad(real, (0, 1), value=True)
            chosen.append(ids)
        return torch.cat(chosen, 1).tolist()

    def _step(self, ids: list[int], cached: int, cache: KVCache) -> torch.Tensor:
        """The logits of one request's next tokens, [tokens, vocabulary]."""
        new = torch.tensor([ids], device=self.group.device)
        real = new.new_ones(1, cached + len(ids), dtype=torch.bool)
        return self.model.lm_head(self.model(new, real, cache))[0]

    def logits(self, passages: list[list[int]]) -> None:
        """One pass for them all. Their padding comes last, so no token sees it."""
        rows = [torch.tensor(ids[:-1], device=self.group.device) for ids in passages]
        padded = pad_sequence(rows, batch_first=True)
        hidden, found = self.model(padded, torch.ones_like(padded, dtype=torch.bool), {}), []
        for states, row in zip(hidden, rows, strict=True):
            logits = self.model.lm_head.for_first_rank(states[: len(row)])
            if logits is not None:
                found.append(logits)
        if found:
            save_logits(found, self.rendezvous)

    def _record_request(
        self, recorder: EngineRecorder, number: int, prompt: list[int], workload: Workload
    ) -> list[int]:
        """Returns the tokens that it sampled."""
        ids, cached = list(prompt), 0
        cache: KVCache = {}
        while cached < len(prompt) + workload.decode_steps:
            new = ids[cached:][: workload.step_tokens]
            logits = self._step(new, cached, cache)
            positions = torch.arange(cached, cached + len(new), device=logits.device)
            recorder.end_step(torch.tensor(number), positions, logits)
            cached += len(new)
            if cached == len(ids):
                ids.append(int(logits[-1].argmax()))
        return ids[len(prompt) :]

    def record(self, workloads: Sequence[Workload]) -> list[Path]:
        """This engine takes requests one at a time."""
        requests: list = []
        with EngineRecorder(self.model, self.identity, self.group.rank) as recorder:
            for workload in workloads:
                for prompt in workload.prompts:
                    sampled = self._record_request(recorder, len(requests), prompt, workload)
                    requests.append(workload.request(prompt, sampled))
        file = self.rendezvous.trace_file(self.group.rank)
        recorder.trace(requests, self.dtype, engine="lab").save(file)
        return [file]


class LabEngine(Engine[LiveEngine]):
    name = "lab"
    live: type[LiveEngine] = LiveEngine

    def sizes(self, checkpoint: Checkpoint) -> list[int]:
        config, kind = checkpoint.text_config, checkpoint.config.model_type
        if kind != "aria":
            raise LabError(f"The lab's engine runs Aria alone, and {checkpoint.name} is {kind}. Use --engine vllm.")
        plain_rope = config.rope_parameters["rope_type"] == "default"
        if not plain_rope or config.attention_bias or config.mlp_bias or config.hidden_act != "silu":
            raise LabError("The lab's engine has no biases, rope scaling or activation but SiLU. Use --engine vllm.")
        return capacity.dividing_sizes(config, also=(config.vocab_size,))

    def require_fit(self, config: RunConfig) -> None:
        checkpoint = config.checkpoint
        self.require_division(checkpoint, config.tp)
        check_weights(checkpoint)
        logits = 4 * config.max_tokens * checkpoint.text_config.vocab_size
        shared_out = checkpoint.parameters * config.dtype.itemsize + _LOGITS_IN_CALLER * logits
        each = _LOGITS_IN_RANK * logits + _RANK_BYTES
        capacity.require_memory(checkpoint.name, config.tp, config.device, shared_out, each)

    def _new_host(self, device: str, environment: dict[str, str]) -> Host:
        self.kernels["torch"] = "real"
        return Host([__name__], environment)

    def _start_ranks(self, host: Host, config: RunConfig) -> AbstractContextManager[Ranks]:
        checkpoint, text = config.checkpoint, config.checkpoint.text_config
        shape = Shape(
            layers=text.num_hidden_layers,
            kv_heads=text.num_key_value_heads,
            head_dim=text.head_dim,
            top_k=text.moe_topk,
            eps=text.rms_norm_eps,
            rope_theta=text.rope_parameters["rope_theta"],
        )
        arguments = config.device, checkpoint.folder, config.dtype, shape, identity(checkpoint.config)
        return host.ranks(config.tp, LabWorker, *arguments)
