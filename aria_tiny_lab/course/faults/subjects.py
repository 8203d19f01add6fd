"""The small models that faults are injected into. Three ranks divide each of them."""

from typing import Any

import torch
from torch import Tensor, nn

from aria_tiny_lab.models.checkpoint import Model, resolve
from aria_tiny_lab.models.hub import DONOR
from aria_tiny_lab.models.prompts import random_tokens
from aria_tiny_lab.models.texts import PASSAGES
from aria_tiny_lab.models.tiny import random_model

TRAINED, LAYERS, _ROWS, _TOKENS = "SmolLM2", 3, 8, 28
_SIZES = dict(vocab_size=500, hidden_size=192, intermediate_size=288, num_attention_heads=6, num_key_value_heads=3)
_SIZES |= dict(num_hidden_layers=LAYERS, bos_token_id=1, eos_token_id=2, pad_token_id=0)
_MOE = dict(num_experts_per_tok=2, moe_intermediate_size=96)
_RANDOM: dict[str, dict[str, Any]] = {
    "olmo2": {},  # norms after the branches, and a full-width Q/K norm
    "starcoder2": {},  # LayerNorm, biases, and an MLP with no gate
    "mixtral": dict(num_local_experts=8, intermediate_size=96),
    "glm4_moe": _MOE | dict(n_routed_experts=8, first_k_dense_replace=0, routed_scaling_factor=2.5, head_dim=32),
    # The method was finished before it was tried on these two.
    "cohere": {},  # attention and MLP side by side, and scaled logits
    "qwen3_moe": _MOE | dict(num_experts=8, norm_topk_prob=True, head_dim=32),
}
HELD_OUT = ("cohere", "qwen3_moe")
SUBJECTS = (TRAINED, *(name for name in _RANDOM if name not in HELD_OUT))


def _trained(seed: int) -> tuple[Model, Tensor]:
    """SmolLM2's first layers on English text. Its vocabulary is cut to the tokens in use, which only saves time."""
    checkpoint = resolve(DONOR)
    model = checkpoint.load(num_hidden_layers=LAYERS)
    rows = [ids[seed : seed + _TOKENS] for ids in checkpoint.tokenizer(PASSAGES)["input_ids"]]
    kept, ids = torch.cat([torch.tensor(rows).flatten(), torch.arange(400)]).unique(return_inverse=True)
    weight = nn.Parameter(model.get_input_embeddings().weight.data[kept])
    model.get_input_embeddings().weight = model.lm_head.weight = weight
    model.config.vocab_size = model.lm_head.out_features = len(kept)
    return model, ids[: _ROWS * _TOKENS].view(_ROWS, _TOKENS)


def subject(name: str, seed: int = 0) -> tuple[Model, Tensor]:
    """A float32 model, and tokens for it."""
    from transformers import AutoConfig

    if name == TRAINED:
        return _trained(seed)
    config = AutoConfig.for_model(name, **_SIZES | _RANDOM[name])
    return random_model(config, seed), random_tokens(config.vocab_size, _ROWS, _TOKENS, seed)
