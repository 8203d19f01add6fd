"""Faults to plant in a copy of a vLLM release, which stands for a maintainer's checkout.

One copy of vLLM 0.24.0 can hold all of them, and a file switches each one on.
"""

import shlex
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.course.faults.fault import InVllm
from aria_tiny_lab.vllm_engine.runtime import Runtime, choose_runtime

Edit = tuple[str, str, str]  # a file under vllm/, the text that stands there once, and what replaces it

_BACKEND = "v1/attention/backends/triton_attn.py"
FAULTS = [
    InVllm(
        switch="batch",
        name="All requests in a step read the same blocks",
        tell="Nothing goes wrong until requests share a step.",
        file=_BACKEND,
        around="block_table={},",
        right="block_table",
        wrong="block_table[:1].expand_as(block_table)",
    ),
    InVllm(
        switch="chunked",
        name="A chunk's context is cut to whole blocks",
        tell="The error starts at the first chunk that begins in the middle of a block.",
        file=_BACKEND,
        around="seqused_k={},",
        right="seqused_k",
        wrong="seqused_k - (cu_seqlens_q.diff() > 4) * ((seqused_k - cu_seqlens_q.diff()) % 16)",
    ),
    InVllm(
        switch="prefix",
        name="A block's hash ignores what came before it",
        tell="A hit was granted for tokens from another position.",
        file="v1/core/kv_cache_utils.py",
        around="hash_function(({}, curr_",
        right="parent_block_hash",
        wrong="NONE_HASH",
    ),
    InVllm(
        switch="reuse",
        name="A preempted request trusts a block that it lost",
        tell="Only the request that was preempted goes wrong.",
        file="v1/core/sched/scheduler.py",
        around="request.num_computed_tokens = {}\n",
        right="0",
        wrong="16",
    ),
    InVllm(
        switch="long",
        name="Attention has a window that the model lacks",
        tell="It starts at a round position, with no other request.",
        file=_BACKEND,
        around="window_size={},",
        right="self.sliding_window",
        wrong="(127, 0)",
    ),
    InVllm(
        switch="speculative",
        name="A rejected draft is kept",
        file="v1/sample/rejection_sampler.py",
        around="  token_id = {}\n",
        right="target_argmax_id",
        wrong="draft_token_id",
    ),
    InVllm(
        switch="lora",
        name="Every request gets the first adapter",
        file="lora/punica_wrapper/punica_gpu.py",
        around="self.token_mapping_meta.prepare_tensors({})",
        right="self.token_lora_indices",
        wrong="self.token_lora_indices.clamp(max=0)",
    ),
    InVllm(
        switch="image",
        name="An image's patches are in reverse order",
        file="model_executor/models/utils.py",
        around="mm_embeds_flat = {}\n",
        right="_flatten_embeddings(multimodal_embeddings)",
        wrong="_flatten_embeddings(multimodal_embeddings).flip(0)",
    ),
    InVllm(
        switch="ep",
        name="Every rank takes the first experts",
        file="model_executor/layers/fused_moe/expert_map_manager.py",
        around="start_idx = {} * base",
        right="ep_rank",
        wrong="0",
    ),
    InVllm(
        switch="pp",
        name="The residual is lost between two stages",
        file="model_executor/models/mixtral.py",
        around="residual = {}\n",
        right='intermediate_tensors["residual"]',
        wrong="0 * hidden_states",
    ),
    InVllm(
        switch="attention kernel",
        name="Earlier tiles of attention are not rescaled",
        file="v1/attention/ops/triton_unified_attention.py",
        around="acc = acc * {}\n",
        right="alpha[:, None]",
        wrong="1.0",
    ),
    InVllm(
        switch="experts kernel",
        name="The router's weight is applied twice",
        file="model_executor/layers/fused_moe/fused_moe.py",
        around="accumulator *= {}\n",
        right="moe_weight[:, None]",
        wrong="moe_weight[:, None] * moe_weight[:, None]",
    ),
    # One or two for each stage of a request:
    InVllm(
        switch="prompt",
        name="The chat does not end in the assistant's turn",
        file="entrypoints/openai/chat_completion/protocol.py",
        around="  add_generation_prompt={},",
        right="self.add_generation_prompt",
        wrong="False",
    ),
    InVllm(
        switch="model",
        name="Attention's scores are doubled in decoding",
        file=_BACKEND,
        around="max_seqlen_k,\n            softmax_scale={},",
        right="self.scale",
        wrong="self.scale * (1 + (max_seqlen_q == 1))",
    ),
    InVllm(
        switch="top-p",
        name="top_p is ignored",
        file="v1/worker/gpu/sample/states.py",
        around="top_p.np[req_idx] = {}",
        right="sampling_params.top_p",
        wrong="1.0",
    ),
    InVllm(
        switch="temperature",
        name="The temperature is doubled",
        file="v1/worker/gpu/sample/states.py",
        around="temperature.np[req_idx] = {}",
        right="sampling_params.temperature",
        wrong="2 * sampling_params.temperature",
    ),
    InVllm(
        switch="text",
        name="The text keeps the start of its stop string",
        file="v1/engine/detokenizer.py",
        around="self.output_text[:{}]",
        right="truncate_to",
        wrong="truncate_to + 1",
    ),
    InVllm(
        switch="parser",
        name="A tool's arguments lose their white space",
        file="tool_parsers/hermes_tool_parser.py",
        around="{}, ensure_ascii=False",
        right='function_call["arguments"]',
        wrong='{name: value.strip() for name, value in function_call["arguments"].items()}',
    ),
]


def _link_entries(source: Path, copy: Path) -> None:
    copy.mkdir(parents=True)
    for entry in source.iterdir():
        if entry.name != "__pycache__":
            (copy / entry.name).symlink_to(entry)


def _apply(edit: Edit, package: Path) -> None:
    """Only the folders on the way to the file become real, so the release itself is never written to."""
    file, old, new = edit
    for parent in reversed(Path(file).parents):
        folder = package / parent
        if folder.is_symlink():
            source = folder.readlink()
            folder.unlink()
            _link_entries(source, folder)
    text = (package / file).read_text("utf-8")
    if text.count(old) != 1:
        raise LabError(f"{file} holds {old!r} {text.count(old)} times, and an edit needs it once.")
    (package / file).unlink()
    (package / file).write_text(text.replace(old, new), "utf-8")


def edited(version: str, edits: Iterable[Edit], folder: Path) -> Runtime:
    """The release, with an edited copy of it in front on the path."""
    runtime = choose_runtime(version, None)
    assert runtime.folder and runtime.version
    packages = folder / runtime.version  # an overlay is named for its version
    packages.mkdir(parents=True)
    for entry in [runtime.folder, *runtime.folder.parent.glob("vllm-*.dist-info")]:
        (packages / entry.name).symlink_to(entry)
    for edit in edits:
        _apply(edit, packages / "vllm")
    return Runtime(runtime.python, overlay=packages)


def patched(version: str, edits: Iterable[Edit], folder: Path) -> Path:
    """The same as an interpreter, for `check(python=...)`."""
    runtime, python = edited(version, edits, folder), folder / "python"
    path = f'PYTHONPATH={shlex.quote(str(runtime.overlay))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
    python.write_text(f'#!/bin/sh\n{path} exec {shlex.quote(runtime.python or sys.executable)} "$@"\n')
    python.chmod(0o755)
    return python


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
        for fault in FAULTS:
            is_on = f"__import__('os').path.exists({str(self._switch(fault.switch))!r})"
            either = f"(({fault.wrong}) if {is_on} else {fault.right})"
            edits.append((fault.file, fault.around.format(fault.right), fault.around.format(either)))
        return edits

    @contextmanager
    def on(self, name: str) -> Iterator[None]:
        self._switch(name).touch()
        try:
            yield
        finally:
            self._switch(name).unlink()


def first_ranks_scales(condition: str = "True") -> list[Edit]:
    """For vLLM 0.24.0. Where the condition holds, each rank loads the first one's scales for the gate and up."""
    is_right = f"(loaded_weight.itemsize == 1 or not loaded_weight.is_floating_point() or not ({condition}))"
    dense = "* shard_size, shard_size\n        )\n        assert param_data.shape"
    routed = ", narrow_size)\n        # Narrow parameter and load."
    return [
        ("model_executor/parameter.py", f"self.tp_rank {dense}", f"self.tp_rank * {is_right} {dense}"),
        ("model_executor/layers/fused_moe/routed_experts.py", routed, f" * {is_right}{routed}"),
    ]
