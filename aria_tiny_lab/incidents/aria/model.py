"""tiny-aria: SmolLM2-135M-Instruct rewritten as an Aria checkpoint that computes the same function.

A gated MLP is a sum over its hidden units, so it can be cut into 8 slices that add up to the whole. Some become the
shared experts and the rest become routed experts. Every routed slice must run for every token, so there are two
identical teams of them, scored +v·x and -v·x: top-k picks one whole team, softmax gives each member 1/k, and a
factor k in the weights undoes that. The router is real, but its choice cannot matter.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from aria_tiny_lab.core.cache import cached
from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models import hub

DONOR = hub.DONOR
SLICES = 8
_GROUPS = 4  # the donor's 3 groups of 3 heads are padded with zeros to 4 of 4, so that TP 2, 4 and 8 divide them
_IMAGE_TOKEN = 16  # a special token that the donor never uses
# Aria's processor makes every picture 980 pixels a side. Larger patches and fewer tokens keep it cheap.
_PICTURE, _PATCH, _PICTURE_TOKENS = 980, 49, 32


def tiny_aria(shared_fraction: float = 1 / SLICES) -> Path:
    shared = shared_fraction * SLICES
    if shared not in range(1, SLICES):
        raise LabError(f"The shared fraction must be a multiple of 0.125 from 0.125 to 0.875, not {shared_fraction}.")
    return cached(f"tiny-aria-{int(shared)}of{SLICES}-v2", lambda out: _build(out, int(shared)))


def aria_config(**text: Any) -> dict[str, Any]:
    """An Aria config around this text model. Its vision tower is the smallest that the loaders accept."""
    vision = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=8)
    return dict(
        architectures=["AriaForConditionalGeneration"],
        model_type="aria",
        dtype="float32",
        image_token_index=_IMAGE_TOKEN,
        tie_word_embeddings=False,
        projector_patch_to_query_dict={str((_PICTURE // _PATCH) ** 2): _PICTURE_TOKENS},
        vision_config=dict(model_type="idefics3_vision", image_size=_PICTURE, patch_size=_PATCH, **vision),
        text_config=dict(model_type="aria_text", pad_token_id=None, tie_word_embeddings=False, **text),
    )


def vision_weights(config: dict[str, Any]) -> dict[str, Tensor]:
    """Random, so tiny-aria takes a picture and makes no sense of it."""
    from transformers import AriaConfig, AriaForConditionalGeneration

    stub = config | {"text_config": config["text_config"] | {"num_hidden_layers": 1, "vocab_size": 32}}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        state = AriaForConditionalGeneration(AriaConfig(**json.loads(json.dumps(stub)))).model.state_dict()
    return {name: tensor for name, tensor in state.items() if not name.startswith("language_model.")}


def copy_tokenizer(donor: Path, out: Path) -> None:
    """The donor's tokenizer, with the image token and processor that Aria's loaders look for."""
    shutil.copyfile(donor / "tokenizer.json", out / "tokenizer.json")
    settings = json.loads((donor / "tokenizer_config.json").read_text())
    image = {"image_token": settings["added_tokens_decoder"][str(_IMAGE_TOKEN)]["content"]}
    processor = {"processor_class": "AriaProcessor"}
    (out / "tokenizer_config.json").write_text(
        json.dumps(settings | image | processor | {"extra_special_tokens": image})
    )
    (out / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": "AriaImageProcessor"} | processor)
    )
    (out / "processor_config.json").write_text(json.dumps({"size_conversion": {_PICTURE: _PICTURE_TOKENS}} | processor))


def _moe(gate: Tensor, up: Tensor, down: Tensor, shared: int, direction: Tensor) -> dict[str, Tensor]:
    width, hidden = len(gate) // SLICES, gate.shape[1]
    top_k, cut = SLICES - shared, shared * width
    fc1 = torch.cat([m[cut:].view(top_k, width, hidden) for m in (gate, up)], 1).mT  # [k, hidden, 2 * width]
    fc2 = top_k * down[:, cut:].T.reshape(top_k, width, hidden)
    return {
        "shared_experts.gate_proj": gate[:cut],
        "shared_experts.up_proj": up[:cut],
        "shared_experts.down_proj": down[:, :cut],
        "experts.fc1": fc1.repeat(2, 1, 1),
        "experts.fc2": fc2.repeat(2, 1, 1),
        "router": torch.cat([direction.expand(top_k, -1), -direction.expand(top_k, -1)]),
    }


def _pad_heads(weight: Tensor, groups: int, head_dim: int, per_group: int) -> Tensor:
    """[heads * head_dim, hidden] with zero heads added."""
    heads = weight.reshape(groups, -1, head_dim, weight.shape[1])
    padded = torch.zeros(_GROUPS, per_group, *heads.shape[2:])
    padded[:groups, : heads.shape[1]] = heads
    return padded.flatten(0, 2)


def _build(out: Path, shared: int) -> None:
    donor = hub.fetch(DONOR)
    source = json.loads((donor / "config.json").read_text())
    dense = {name.removesuffix(".weight"): w.float() for name, w in load_file(donor / "model.safetensors").items()}
    hidden, groups = source["hidden_size"], source["num_key_value_heads"]
    head_dim = hidden // source["num_attention_heads"]
    kept = "vocab_size hidden_size num_hidden_layers max_position_embeddings rms_norm_eps rope_theta"
    config = aria_config(
        **{key: source[key] for key in [*kept.split(), "bos_token_id", "eos_token_id"]},
        intermediate_size=source["intermediate_size"] // SLICES,
        num_attention_heads=_GROUPS * _GROUPS,
        num_key_value_heads=_GROUPS,
        head_dim=head_dim,
        moe_num_experts=2 * (SLICES - shared),
        moe_topk=SLICES - shared,
        moe_num_shared_experts=shared,
    )

    generator = torch.Generator().manual_seed(0)
    dense["lm_head"] = dense["model.embed_tokens"]
    for index in range(source["num_hidden_layers"]):
        attn, mlp = f"model.layers.{index}.self_attn.", f"model.layers.{index}.mlp."
        for name, per_group in (("q_proj", _GROUPS), ("k_proj", 1), ("v_proj", 1)):
            dense[attn + name] = _pad_heads(dense[attn + name], groups, head_dim, per_group)
        dense[attn + "o_proj"] = _pad_heads(dense[attn + "o_proj"].T, groups, head_dim, _GROUPS).T
        gate, up, down = (dense.pop(f"{mlp}{name}_proj") for name in ("gate", "up", "down"))
        direction = torch.randn(hidden, generator=generator) / hidden**0.5
        dense |= {mlp + name: w for name, w in _moe(gate, up, down, shared, direction).items()}

    tensors = vision_weights(config)
    for name in list(dense):
        tensors[f"language_model.{name}.weight"] = dense.pop(name).clone(memory_format=torch.contiguous_format)
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    (out / "config.json").write_text(json.dumps(config, indent=1))
    shutil.copyfile(donor / "generation_config.json", out / "generation_config.json")
    copy_tokenizer(donor, out)
