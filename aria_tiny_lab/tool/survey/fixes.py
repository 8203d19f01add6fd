"""Each function fixes one cause on a rank's live vLLM model, in memory. They are proofs of a cause, not patches."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.models.parts import FUSED


def _parts(attribute: str) -> dict[str | int | None, str]:
    """The checkpoint's matrices that a layer holds, by the ids that vLLM's loaders give them."""
    if attribute not in FUSED:
        return {None: attribute}
    shard_ids: Sequence[str | int] = "qkv" if attribute == "qkv_proj" else range(len(FUSED[attribute]))
    return dict(zip(shard_ids, FUSED[attribute], strict=True))


def apply_fixes(model: Model, names: Sequence[str]) -> None:
    with torch.no_grad():
        for name in names:
            globals()[name](model)


def _named(model: Model, *attributes: str) -> Iterator[tuple[str, Any]]:
    return ((name, module) for name, module in model.named_modules() if name.rpartition(".")[2] in attributes)


def _saved(model: Model) -> dict[str, Tensor]:
    return load_file(Path(model.config.name_or_path, "model.safetensors"), str(next(model.parameters()).device))


def reduce_shared_experts_once(model: Model) -> None:
    for _, shared in _named(model, "shared_experts"):
        shared.down_proj.reduce_results = False


def add_head_bias(model: Model) -> None:
    processor = model.logits_processor
    processor.forward = partial(processor.forward, embedding_bias=model.lm_head.bias)


def remove_yarn_gain(model: Model) -> None:
    for _, rope in _named(model, "rotary_emb"):  # the layers share one, and it is listed once
        rope.cos_sin_cache /= rope.mscale


def scale_late_queries(model: Model) -> None:
    rope = model.config.rope_parameters
    for _, attention in _named(model, "self_attn"):
        attention.do_llama_4_scaling = True
        attention.llama_4_scaling_beta = rope["llama_4_scaling_beta"]
        attention.llama_4_scaling_original_max_position_embeddings = rope["original_max_position_embeddings"]


def use_tanh_gelu(model: Model) -> None:
    for _, mlp in _named(model, "mlp"):
        mlp.gelu_impl = nn.GELU("tanh")


def use_configured_final_eps(model: Model) -> None:
    model.model.norm.variance_epsilon = model.config.rms_norm_eps


def use_short_rope(model: Model) -> None:
    for _, rope in _named(model, "rotary_emb"):
        rope.use_long_rope = False


def tune_temperature(model: Model) -> None:
    for _, attention in _named(model, "self_attn"):
        attention.attn_temperature_tuning = True


def use_default_latent_eps(model: Model) -> None:
    for _, norm in _named(model, "q_a_layernorm", "kv_a_layernorm"):
        norm.variance_epsilon = 1e-6


def load_biases(model: Model) -> None:
    """Give each linear layer the bias that the checkpoint holds for it, sharded by the layer's own loader."""
    saved = _saved(model)
    for name, layer in model.named_modules():
        parent, _, attribute = name.rpartition(".")
        sources = _parts(attribute)
        biases = {shard: saved[key] for shard, source in sources.items() if (key := f"{parent}.{source}.bias") in saved}
        if not biases or not hasattr(layer, "skip_bias_add") or layer.bias is not None:
            continue
        bias: Any = nn.Parameter(layer.weight.new_zeros(sum(layer.output_partition_sizes)), requires_grad=False)
        bias.output_dim = 0
        for shard, values in biases.items():
            layer.weight_loader(bias, values, *([] if shard is None else [shard]))
        layer.bias, layer.skip_bias_add = bias, False
    if (head := saved.get("lm_head.bias")) is not None:
        model.logits_processor.register_forward_hook(lambda *call: None if call[-1] is None else call[-1] + head)


def clip_qkv(model: Model) -> None:
    def clip(tensor: Tensor) -> Tensor:
        return tensor.clamp(-model.config.clip_qkv, model.config.clip_qkv)

    for _, attention in _named(model, "self_attn"):
        attention.rotary_emb.register_forward_pre_hook(lambda _, args: (args[0], clip(args[1]), clip(args[2])))
        attention.attn.register_forward_pre_hook(lambda _, args: (args[0], args[1], clip(args[2])))


def normalise_top_k(model: Model) -> None:
    for _, experts in _named(model, "experts"):
        experts.router.renormalize = True


def follow_layer_types(model: Model) -> None:
    for (_, attention), kind in zip(_named(model, "attn"), model.config.layer_types, strict=True):
        is_sliding = kind == "sliding_attention"
        attention.impl.sliding_window = (model.config.sliding_window - 1, 0) if is_sliding else (-1, -1)


def leave_scores_unscaled(model: Model) -> None:
    for block in model.transformer.h:
        block.attn.attn.impl.scale = 1.0


def widen_activation(model: Model) -> None:
    saved = _saved(model)
    for name, activation in _named(model, "act_fn"):
        activation.float().load_state_dict({key: saved[f"{name}.{key}"] for key in activation.state_dict()})


def add_per_layer_embeddings(model: Model) -> None:
    forward, look_up = model.forward, model.model.get_per_layer_input_embeddings

    def with_embeddings(input_ids: Tensor, **others: object) -> Tensor:
        embeddings = look_up(input_ids).unflatten(-1, (model.config.num_hidden_layers, -1))
        return forward(input_ids, per_layer_inputs=embeddings, **others)

    model.forward = with_embeddings


def scale_per_layer_projection(model: Model) -> None:
    """A norm of x / sqrt(n) is the norm of x with n times the eps."""
    for _, norm in _named(model, "per_layer_projection_norm"):
        norm.variance_epsilon *= model.config.hidden_size


def reorder_adapters_for_rope(model: Model) -> None:
    """As vLLM reorders the rows of Llama 4's own query and key matrices."""

    def reordered(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (-1, model.config.get_text_config().head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)

    def set_lora(own: Any, index: int, lora_a: list[Tensor], lora_b: list[Tensor]) -> None:
        query, key, value = lora_b
        own(index, lora_a, [reordered(query), reordered(key), value])

    for _, projection in _named(model, "qkv_proj"):
        if hasattr(projection, "set_lora"):
            projection.set_lora = partial(set_lora, projection.set_lora)


def rename_adapters_output_layer(model: Any) -> None:
    """vLLM looks for an adapter's renames on the outer model, and this one keeps them on the inner."""
    renames = model.model.hf_to_vllm_mapper
    model.hf_to_vllm_mapper = type(renames)(orig_to_new_substr=renames.orig_to_new_substr)
