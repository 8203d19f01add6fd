"""What `--kernels torch` runs in place of vLLM's LoRA kernels. Each has the arguments of the kernel's launcher."""

import torch
from torch import Tensor

from aria_tiny_lab.vllm_engine.cpu.quick import pairs_and_experts


def lora_shrink(
    inputs: Tensor, lora_a_weights: list[Tensor], output_tensor: Tensor, token_lora_mapping: Tensor, scaling: float
) -> None:
    """Each token times its adapter's first matrix, for each slice of a fused layer. Adapter -1 is none."""
    output_tensor.zero_()
    for adapter in token_lora_mapping[token_lora_mapping >= 0].unique().tolist():
        rows = token_lora_mapping == adapter
        for out, weights in zip(output_tensor, lora_a_weights, strict=True):
            out[rows] = (scaling * inputs[rows].float() @ weights[adapter].flatten(0, -2).float().T).to(out.dtype)


def lora_expand(
    inputs: Tensor,
    lora_b_weights: list[Tensor],
    output_tensor: Tensor,
    token_lora_mapping: Tensor,
    offset_start: int = 0,
    add_inputs: bool = False,
) -> None:
    """And times its second matrix, into that slice's columns of the output."""
    for adapter in token_lora_mapping[token_lora_mapping >= 0].unique().tolist():
        rows, start = token_lora_mapping == adapter, offset_start
        for shrunk, weights in zip(inputs, lora_b_weights, strict=True):
            matrix = weights[adapter].flatten(0, -2)
            columns = slice(start, start + len(matrix))
            added = shrunk[rows, : matrix.shape[1]].to(matrix.dtype).float() @ matrix.float().T
            before = output_tensor[rows, columns] if add_inputs else 0
            output_tensor[rows, columns] = before + added.to(output_tensor.dtype)
            start = columns.stop


# They choose how the kernel divides its work, or repeat what the tensors say.
_TILING = ("block_size_n", "block_size_k", "group_size_m", "num_warps", "num_stages", "split_k")
EXPERTS_IGNORE = (
    *(f"{half}_{name}" for half in ("shrink", "expand") for name in _TILING),
    *("expand_block_size_m", "max_lora_rank", "lora_ids", "num_active_loras"),
)


def expert_adapters(
    output: Tensor,
    qcurr_hidden_states: Tensor,
    lora_a_stacked: list[Tensor],
    lora_b_stacked: list[Tensor],
    topk_weights: Tensor,
    sorted_token_ids: Tensor | None,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor | None,
    token_lora_mapping: Tensor,
    top_k_num: int,
    adapter_enabled: Tensor,
    shrink_block_size_m: int,
    mul_routed_weight: bool = False,
    add_inputs: bool = True,
) -> None:
    """Both matrices, for each (token, choice) pair. The weights are [adapters, experts, outputs, inputs]."""
    out, count = output.view(-1, output.shape[-1]), topk_weights.numel()
    for adapter in adapter_enabled[: len(lora_a_stacked[0])].nonzero()[:, 0].tolist():
        if sorted_token_ids is None or num_tokens_post_padded is None:  # a block for each pair
            pairs = (token_lora_mapping[torch.arange(count) // top_k_num] == adapter).nonzero()[:, 0]
            experts = expert_ids[pairs]
        else:
            blocks = sorted_token_ids[adapter], expert_ids[adapter], num_tokens_post_padded[adapter]
            pairs, experts = pairs_and_experts(*blocks, shrink_block_size_m, count)
        pairs, experts = pairs[experts >= 0], experts[experts >= 0]
        inputs = qcurr_hidden_states[pairs if mul_routed_weight else pairs // top_k_num, :, None].float()
        slices = []
        for a, b in zip(lora_a_stacked, lora_b_stacked, strict=True):
            shrunk = (a[adapter, experts].float() @ inputs).to(b.dtype)
            slices.append((b[adapter, experts].float() @ shrunk.float())[..., 0])
        added = torch.cat(slices, 1)
        if mul_routed_weight:
            added *= topk_weights.flatten()[pairs, None]
        columns = slice(added.shape[1])
        before = out[pairs, columns] if add_inputs else 0
        out[pairs, columns] = before + added.to(out.dtype)
