"""Small random models of the survey's architectures, and harmless changes to them, for the error-rate benchmarks."""

import copy
import random
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import torch

from aria_tiny_lab import Trace, record
from aria_tiny_lab.core.models.checkpoint import Model, resolve
from aria_tiny_lab.core.models.parts import DoesNotApply, Target
from aria_tiny_lab.core.models.prompts import random_tokens
from aria_tiny_lab.core.progress import quiet_transformers
from aria_tiny_lab.course.faults import local
from aria_tiny_lab.tool.survey.architectures import CONFIGS
from aria_tiny_lab.tool.tiny.tiny import random_model

DENSE = "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi olmo2 granite cohere starcoder2 stablelm gpt_neox glm4"
MOE = "mixtral qwen2_moe qwen3_moe olmoe granitemoe glm4_moe deepseek_v3"
HARMLESS = (local.no_change, local.eager_attention, local.other_chunking, local.one_cast_norms, local.other_sum_order)
_SHAPES = ((1, 12), (1, 40), (3, 24), (2, 56))


class Run(NamedTuple):
    about: str
    reference: Model
    candidate: Model
    ids: torch.Tensor
    decode_steps: int

    def trace(self) -> Trace:
        return record(self.candidate, self.ids, decode_steps=self.decode_steps)


def harmless_runs(count: int) -> Iterator[Run]:
    """Each has its own weights and tokens. Three in five are in bfloat16."""
    names = f"{DENSE} {MOE}".split()
    for seed in range(count):
        draw, name = random.Random(seed), names[seed % len(names)]
        with quiet_transformers():
            reference = random_model(resolve(CONFIGS / name).config, seed).requires_grad_(False)
        dtype = draw.choice([torch.bfloat16] * 3 + [torch.float16, torch.float32])
        candidate, change = copy.deepcopy(reference).to(dtype), draw.choice(HARMLESS)
        with suppress(DoesNotApply):
            change(Target(candidate, draw.randrange(2)))
        ids = random_tokens(reference.config.vocab_size, *draw.choice(_SHAPES), seed)
        yield Run(f"{name}, {dtype}, {change.__name__}, seed {seed}", reference, candidate, ids, draw.choice([0, 4]))
