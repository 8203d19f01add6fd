"""The workloads that `check` runs. Each says how to build its requests, and how the engine's record shows it.

Only `long` and `image` go past the length of `single`, so a fault that needs a position is never put down to a batch.
"""

from collections.abc import Callable
from dataclasses import dataclass

from aria_tiny_lab.diagnosis.coverage import Coverage
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.processes.run_config import EngineArguments
from aria_tiny_lab.processes.workload import LATER, Picture
from aria_tiny_lab.processes.workload import Workload as Workload
from aria_tiny_lab.runs.material import Material

MAX_TOKENS = 64  # enough for the short ones
LARGEST_BLOCK = 128  # for which a prefix is made
_PROMPT_TOKENS, _DECODE_STEPS = 40, 4
_DRAFT_TOKENS = 3
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM has buffers for


def _single(material: Material) -> Workload:
    return Workload("single", [material.tokens(0, _PROMPT_TOKENS)], _DECODE_STEPS)


def _batch(material: Material) -> Workload:
    """The last two join while the others decode."""
    prompts = [material.tokens(passage, count) for passage, count in ((2, 23), (3, 5), (4, 17), (5, 2))]
    return Workload("batch", prompts, 3, arrivals={2: 1, 3: 2})


def _chunked(material: Material) -> Workload:
    """With blocks of 16, every second edge is on a block's, and the last chunk is one token."""
    return Workload("chunked", [material.tokens(1, 33)], 2, step_tokens=8)


def _prefix(material: Material) -> Workload:
    block = material.block_tokens
    if block > LARGEST_BLOCK:
        raise LabError(f"a block of the cache holds {block} tokens, and the lab's prefixes at most {LARGEST_BLOCK}")
    first = material.tokens(6, 2 * block + 8)
    whole_hit, partial_hit = first[: 2 * block], first[: block + 5] + material.tokens(7, block - 1)
    no_hit = first[block:]  # the same tokens, at other positions
    prompts = [first, whole_hit, partial_hit, no_hit, first]
    return Workload("prefix", prompts, 1, arrivals=dict.fromkeys(range(1, len(prompts)), LATER))


def _reuse(material: Material) -> Workload:
    """One after another, and the second is preempted. A prompt of one token can be mistaken for a decode."""
    prompts = [material.tokens(3, 27), material.tokens(4, 19), material.tokens(5, 2)[1:]]
    return Workload("reuse", prompts, 2, arrivals={1: LATER, 2: LATER}, preempt_at=5, recycles=True)


def _long(material: Material) -> Workload:
    return Workload("long", [material.tokens(2, material.long_tokens - 3)], 2)


def _speculative(material: Material) -> Workload:
    """Only two tokens may be sampled. Whichever the model prefers, this pattern drafts some rightly and some not.

    The last two requests follow an accepted draft by a step with none, one beside the others' drafts and one alone.
    A recurrent layer must then start from the state of the last accepted token, on its path for plain decoding.
    """
    a, b = allowed = list(dict.fromkeys(material.tokens(7, 16)))[-2:]
    pattern = [a, a, a, b, b, b, a, b, a, b]
    undrafted = [token for token in material.tokens(2, 6) if token not in allowed]  # it decodes ahead of the drafts
    prompts = [undrafted, material.tokens(0, 4) + pattern, material.tokens(1, 9) + pattern[:-1]]
    cue = undrafted[0]  # with the token sampled after it, it matches in one place only, whichever way vLLM searches
    prompts += [[cue, a, a, a, *undrafted[1:], cue], [cue, b, b, *undrafted[1:], cue]]
    return Workload("speculative", prompts, 6, arrivals={4: LATER}, allowed_tokens=allowed, draftless={3: a, 4: b})


def _image(material: Material) -> Workload:
    prompt = material.image
    picture = Picture(prompt.text, prompt.image.size, prompt.image.tobytes())
    return Workload("image", prompt.inputs["input_ids"].tolist(), 2, pictures={0: picture})


def _lora(material: Material) -> Workload:
    """Two adapters and none in one batch. Then the first prompt again, which must not come from the other's cache."""
    folders = list(material.adapters)
    prompts = [material.tokens(passage, count) for passage, count in ((0, 19), (1, 7), (2, 12), (0, 19))]
    return Workload("lora", prompts, 1, arrivals={3: LATER}, adapters={0: folders[0], 2: folders[-1], 3: folders[-1]})


def _for_drafts(_: Material) -> EngineArguments:
    ngram = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    return {"speculative_config": ngram | {"num_speculative_tokens": _DRAFT_TOKENS}}


def _for_images(_: Material) -> EngineArguments:
    return {
        "language_model_only": False,
        "skip_tokenizer_init": False,
        "limit_mm_per_prompt": {"image": 1, "video": 0, "audio": 0},
        "skip_mm_profiling": True,
        "mm_processor_cache_gb": 0,
    }


def _for_adapters(material: Material) -> EngineArguments:
    rank = max(adapter.config["r"] for adapter in material.adapters.values())
    buffers = min((size for size in _LORA_RANKS if size >= rank), default=rank)
    return {"enable_lora": True, "max_loras": 2, "max_lora_rank": buffers, "enable_prefix_caching": True}


@dataclass(frozen=True)
class Recipe:
    build: Callable[[Material], Workload]  # raises LabError, with the reason, if it cannot
    happened: Callable[[Coverage], object]
    trigger: str  # for a fault that no simpler workload shows
    needs: Callable[[Material], EngineArguments] = lambda _: {}
    starts_apart: bool = False  # since what it needs changes how every request runs


RECIPES = {
    "single": Recipe(_single, lambda seen: seen.decoded_tokens, "on a single short request"),
    "batch": Recipe(_batch, lambda seen: seen.mixed_steps, "only when requests share a batch"),
    "chunked": Recipe(_chunked, lambda seen: seen.split_prefills, "only when a prefill is split"),
    "prefix": Recipe(
        _prefix,
        lambda seen: seen.cached_tokens,
        "only after a hit in the prefix cache",
        lambda _: {"enable_prefix_caching": True},
    ),
    "reuse": Recipe(_reuse, lambda seen: seen.reused_blocks, "only when a request reuses freed blocks or is preempted"),
    "long": Recipe(_long, lambda seen: seen.tokens > _PROMPT_TOKENS + _DECODE_STEPS, "only in a long sequence"),
    "speculative": Recipe(
        _speculative,
        lambda seen: seen.accepted_drafts and seen.rejected_drafts and seen.draftless_steps,
        "only with speculative decoding",
        _for_drafts,
        starts_apart=True,
    ),
    "image": Recipe(_image, lambda seen: seen.images, "only with an image", _for_images, starts_apart=True),
    "lora": Recipe(_lora, lambda seen: seen.adapters, "only with a LoRA adapter", _for_adapters, starts_apart=True),
}
