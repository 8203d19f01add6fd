"""tiny-mixtral: a seeded random stand-in with the shape of TitanML/tiny-mixtral, whose weights are random too.

The head counts are inferred from the real file's size. Like the real model it starts from transformers' initial
values: N(0, 0.02) for matrices and ones for norms. It has no tokenizer, so its prompts are random tokens.
"""

from pathlib import Path

import torch

from aria_tiny_lab.core.cache import cached
from aria_tiny_lab.core.models.checkpoint import Model

REAL = "TitanML/tiny-mixtral"
_SHAPE = dict(
    vocab_size=32000,
    hidden_size=1024,
    intermediate_size=3584,
    num_hidden_layers=2,
    num_attention_heads=32,
    num_key_value_heads=8,
    num_local_experts=8,
    num_experts_per_tok=2,
    sliding_window=4096,
    rms_norm_eps=1e-5,
)


def random_mixtral(seed: int) -> Model:
    """The stand-in in memory, in bfloat16."""
    from transformers import AutoModelForCausalLM, MixtralConfig
    from transformers.initialization import no_init_weights

    with no_init_weights():  # drawing them here takes a tenth of the time, and a seed outlives transformers' releases
        model = AutoModelForCausalLM.from_config(MixtralConfig(**_SHAPE), dtype=torch.bfloat16)
    generator = torch.Generator().manual_seed(seed)
    for _, weight in sorted(model.named_parameters()):
        if weight.dim() == 1:
            weight.data.fill_(1)
        else:
            for part in weight.data.view(-1).split(2**20):
                part.copy_(torch.empty(len(part)).normal_(0, 0.02, generator=generator))
    return model.eval()


def tiny_mixtral(seed: int = 0) -> Path:
    return cached(f"tiny-mixtral-seed{seed}-v1", lambda out: random_mixtral(seed).save_pretrained(out))
