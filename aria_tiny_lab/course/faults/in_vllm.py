"""Faults to plant in a copy of vLLM 0.24.0. One copy holds them all, and a file switches each on."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from aria_tiny_lab.course.faults.patched import Edit

BACKEND = "v1/attention/backends/triton_attn.py"
NEW = "cu_seqlens_q.diff()"
# Each has a file, a piece of it, and what stands there when the fault is on.
FAULTS = {
    "batch": (BACKEND, "block_table={},", "block_table", "block_table[:1].expand_as(block_table)"),
    "chunked": (BACKEND, "seqused_k={},", "seqused_k", f"seqused_k - ({NEW} > 4) * ((seqused_k - {NEW}) % 16)"),
    "long": (BACKEND, "window_size={},", "self.sliding_window", "(127, 0)"),
    "prefix": ("v1/core/kv_cache_utils.py", "hash_function(({}, curr_", "parent_block_hash", "NONE_HASH"),
    "reuse": ("v1/core/sched/scheduler.py", "request.num_computed_tokens = {}\n", "0", "16"),
    "speculative": ("v1/sample/rejection_sampler.py", "  token_id = {}\n", "target_argmax_id", "draft_token_id"),
    "lora": (
        "lora/ops/triton_ops/lora_kernel_metadata.py",
        "{}, non_blocking=True\n        )\n\n        # token_indices",
        "token_lora_mapping",
        "token_lora_mapping.clamp(max=0)",
    ),
    "image": (
        "model_executor/models/utils.py",
        "mm_embeds_flat = {}\n",
        "_flatten_embeddings(multimodal_embeddings)",
        "_flatten_embeddings(multimodal_embeddings).flip(0)",
    ),
    "ep": ("model_executor/layers/fused_moe/expert_map_manager.py", "start_idx = {} * base", "ep_rank", "0"),
    "pp": (
        "model_executor/models/mixtral.py",
        "residual = {}\n",
        'intermediate_tensors["residual"]',
        "0 * hidden_states",
    ),
    "attention kernel": ("v1/attention/ops/triton_unified_attention.py", "acc = acc * {}\n", "alpha[:, None]", "1.0"),
    "experts kernel": (
        "model_executor/layers/fused_moe/fused_moe.py",
        "accumulator *= {}\n",
        "moe_weight[:, None]",
        "moe_weight[:, None] * moe_weight[:, None]",
    ),
}


class Switches:
    """`edits` put every fault into a copy of vLLM, where each is off until it is switched on."""

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="aria-lab-")
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def _switch(self, name: str) -> Path:
        return Path(self._folder.name, name)

    @property
    def edits(self) -> list[Edit]:
        edits = []
        for name, (file, around, right, wrong) in FAULTS.items():
            either = f"(({wrong}) if __import__('os').path.exists({str(self._switch(name))!r}) else {right})"
            edits.append((file, around.format(right), around.format(either)))
        return edits

    @contextmanager
    def on(self, name: str) -> Iterator[None]:
        self._switch(name).touch()
        try:
            yield
        finally:
            self._switch(name).unlink()
