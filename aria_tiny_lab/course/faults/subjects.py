"""The small models that faults are injected into. Three ranks divide each of them."""

import torch
from torch import Tensor, nn

from aria_tiny_lab.core.models.checkpoint import Model, resolve
from aria_tiny_lab.core.models.hub import DONOR
from aria_tiny_lab.core.models.prompts import random_tokens
from aria_tiny_lab.core.models.texts import PASSAGES
from aria_tiny_lab.tool.survey.architectures import stored_config
from aria_tiny_lab.tool.tiny.tiny import random_model

TRAINED, LAYERS, _ROWS, _TOKENS = "SmolLM2", 3, 8, 28
SUBJECTS = (
    TRAINED,
    "olmo2",  # norms after the branches, and a full-width Q/K norm
    "starcoder2",  # LayerNorm, biases, and an MLP with no gate
    "mixtral",
    "glm4_moe",  # shared experts
)
# The method was finished before it was tried on these two. Cohere has attention and MLP side by side.
HELD_OUT = ("cohere", "qwen3_moe")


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
    config = AutoConfig.for_model(**stored_config(f"{name}/three_ranks"))
    return random_model(config, seed), random_tokens(config.vocab_size, _ROWS, _TOKENS, seed)
