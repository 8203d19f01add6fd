"""The workloads that `check` runs. A recipe says all that there is to know about one.

Only `long` and `image` go past the length of `single`, so a fault that needs a position is never put down to a batch.
This file imports no torch, so that the command line can refuse a wrong name at once.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models import lengths
from aria_tiny_lab.core.workload import LATER, EngineArguments, Picture, Workload
from aria_tiny_lab.tool.findings import Coverage

if TYPE_CHECKING:
    from aria_tiny_lab.core.processes.engine import RunConfig
    from aria_tiny_lab.tool.check.inputs import Inputs

MAX_TOKENS = 64  # enough for the short ones
LARGEST_BLOCK = 128  # for which a prefix is made
_PROMPT_TOKENS, _DECODE_STEPS = 40, 4
_SPARE_TOKENS = 16  # for decoding
_LEAST_LONG = 136  # past the largest tile of any attention kernel
_PAST = 24  # tokens beyond a threshold
_LONG_BY_DEFAULT = 2048  # further thresholds are passed only when `long` is asked for
_DRAFT_TOKENS = 3
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM has buffers for


def _single(inputs: Inputs) -> Workload:
    return Workload("single", [inputs.tokens(0, _PROMPT_TOKENS)], _DECODE_STEPS)


def _batch(inputs: Inputs) -> Workload:
    """The last two join while the others decode."""
    prompts = [inputs.tokens(passage, count) for passage, count in ((2, 23), (3, 5), (4, 17), (5, 2))]
    return Workload("batch", prompts, 3, arrivals={2: 1, 3: 2})


def _chunked(inputs: Inputs) -> Workload:
    """With blocks of 16, every second edge is on a block's, and the last chunk is one token."""
    return Workload("chunked", [inputs.tokens(1, 33)], 2, step_tokens=8)


def _cached_block(inputs: Inputs) -> int:
    block = inputs.block_tokens
    if block > LARGEST_BLOCK:
        raise LabError(f"a block of the cache holds {block} tokens, and the lab's prefixes at most {LARGEST_BLOCK}")
    return block


def _prefix(inputs: Inputs) -> Workload:
    block = _cached_block(inputs)
    first = inputs.tokens(6, 2 * block + 8)
    whole_hit, partial_hit = first[: 2 * block], first[: block + 5] + inputs.tokens(7, block - 1)
    no_hit = first[block:]  # the same tokens, at other positions
    prompts = [first, whole_hit, partial_hit, no_hit, first]
    return Workload("prefix", prompts, 1, arrivals=dict.fromkeys(range(1, len(prompts)), LATER))


def _reuse(inputs: Inputs) -> Workload:
    """One after another, and the second is preempted. A prompt of one token can be mistaken for a decode."""
    prompts = [inputs.tokens(3, 27), inputs.tokens(4, 19), inputs.tokens(5, 2)[1:]]
    return Workload("reuse", prompts, 2, arrivals={1: LATER, 2: LATER}, preempt_at=5, recycles=True)


def _long_tokens(inputs: Inputs) -> int:
    """Enough to pass each length at which the model's behaviour changes."""
    thresholds = lengths.thresholds(inputs.fields).values()
    reached = [length for length in thresholds if length <= _LONG_BY_DEFAULT or "long" in inputs.asked]
    return int(min(max([_LEAST_LONG, *reached]) + _PAST, lengths.longest(inputs.fields)))


def _long(inputs: Inputs) -> Workload:
    return Workload("long", [inputs.tokens(2, _long_tokens(inputs) - 3)], 2)


def _speculative(inputs: Inputs) -> Workload:
    """Only two tokens may be sampled. Whichever the model prefers, this pattern drafts some rightly and some not.

    The last two requests follow an accepted draft by a step with none, one beside the others' drafts and one alone.
    A recurrent layer must then start from the state of the last accepted token, on its path for plain decoding.
    """
    a, b = allowed = list(dict.fromkeys(inputs.tokens(7, 16)))[-2:]
    pattern = [a, a, a, b, b, b, a, b, a, b]
    undrafted = [token for token in inputs.tokens(2, 6) if token not in allowed]  # it decodes ahead of the drafts
    prompts = [undrafted, inputs.tokens(0, 4) + pattern, inputs.tokens(1, 9) + pattern[:-1]]
    cue = undrafted[0]  # with the token sampled after it, it matches in one place only, whichever way vLLM searches
    prompts += [[cue, a, a, a, *undrafted[1:], cue], [cue, b, b, *undrafted[1:], cue]]
    return Workload("speculative", prompts, 6, arrivals={4: LATER}, allowed_tokens=allowed, draftless={3: a, 4: b})


def _image(inputs: Inputs) -> Workload:
    prompt = inputs.image
    picture = Picture(prompt.text, prompt.image.size, prompt.image.tobytes())
    return Workload("image", prompt.inputs["input_ids"].tolist(), 2, pictures={0: picture})


def _lora(inputs: Inputs) -> Workload:
    """Two adapters and none in one batch. Then the first prompt again, which must not come from the other's cache."""
    folders = list(inputs.adapters)
    prompts = [inputs.tokens(passage, count) for passage, count in ((0, 19), (1, 7), (2, 12), (0, 19))]
    return Workload("lora", prompts, 1, arrivals={3: LATER}, adapters={0: folders[0], 2: folders[-1], 3: folders[-1]})


def _reload(inputs: Inputs) -> Workload:
    """One prompt under an adapter, and twice under its successor. Only the last may come from the cache."""
    old, new = reversed(inputs.adapters)
    prompts = [inputs.tokens(0, _cached_block(inputs) + 5)] * 3
    return Workload(
        "reload", prompts, 1, arrivals={1: LATER, 2: LATER}, adapters={0: old, 1: new, 2: new}, reloads=True
    )


def _request(inputs: Inputs) -> Workload:
    """The start of the user's own, so that a fault in its logits can be placed in a module."""
    assert inputs.own_workload
    return inputs.own_workload


def _for_drafts(_: Inputs) -> EngineArguments:
    ngram = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    return {"speculative_config": ngram | {"num_speculative_tokens": _DRAFT_TOKENS}}


def _for_images(_: Inputs) -> EngineArguments:
    return {
        "language_model_only": False,
        "skip_tokenizer_init": False,
        "limit_mm_per_prompt": {"image": 1, "video": 0, "audio": 0},
        "skip_mm_profiling": True,
        "mm_processor_cache_gb": 0,
    }


def _for_adapters(inputs: Inputs) -> EngineArguments:
    rank = max(adapter.config["r"] for adapter in inputs.adapters.values())
    buffers = min((size for size in _LORA_RANKS if size >= rank), default=rank)
    return {"enable_lora": True, "max_loras": 2, "max_lora_rank": buffers, "enable_prefix_caching": True}


def _drafts_in_a_pipeline(config: RunConfig, is_required: bool) -> str | None:
    if config.pp > 1 and not is_required:
        return "vLLM's first model runner fails on drafts in a pipeline, so it runs only if named"
    return None


def _adapters_in_float32(config: RunConfig, is_required: bool) -> str | None:
    if config.device != "cpu" and config.dtype.itemsize > 2:
        return "vLLM's LoRA kernels need a 16-bit dtype"
    return None


@dataclass(frozen=True, kw_only=True)
class Recipe:
    build: Callable[[Inputs], Workload]  # raises LabError, with the reason, if it cannot
    happened: Callable[[Coverage], object]  # by the engine's own record
    trigger: str  # how the report describes a fault that no simpler workload shows
    # What the engine is started with:
    tokens: Callable[[Inputs], int] = lambda _: MAX_TOKENS
    needs: Callable[[Inputs], EngineArguments] = lambda _: {}
    starts_apart: Callable[[Inputs], bool] = lambda _: False  # if what it needs changes how every request runs
    # When it runs:
    is_essential: bool = False  # if it cannot run, then the model cannot
    needs_a_tower: bool = False
    needs_a_request: bool = False
    only_if_named: bool = False
    conflicts: Mapping[str, object] = field(default_factory=dict)  # engine arguments under which it cannot
    turned_on_by: str = ""  # a user who gives this engine argument wants the feature checked, so it must happen
    obstacle: Callable[[RunConfig, bool], str | None] = lambda config, is_required: None
    is_one_sequence: bool = False  # then the position at which a fault starts is the model's, and not a schedule's


# Most releases fail these, whatever the model, and only those who reload adapters are affected.
_RELOAD = Recipe(
    build=_reload,
    happened=lambda seen: seen.adapters > 1 and seen.cached_tokens,
    trigger="only when an adapter is reloaded under its old name",
    tokens=lambda inputs: LARGEST_BLOCK + _SPARE_TOKENS if inputs.is_hybrid else MAX_TOKENS,
    needs=_for_adapters,
    starts_apart=lambda _: True,
    only_if_named=True,
    conflicts={"enable_lora": False, "enable_prefix_caching": False},
    obstacle=_adapters_in_float32,
)

# The simplest comes first.
RECIPES = {
    "single": Recipe(
        build=_single,
        happened=lambda seen: seen.decoded_tokens,
        trigger="on a single short request",
        is_essential=True,
        is_one_sequence=True,
    ),
    "request": Recipe(
        build=_request,
        happened=lambda seen: seen.decoded_tokens,
        trigger="on your own request",
        tokens=lambda inputs: len(_request(inputs).prompts[0]) + _request(inputs).decode_steps + _SPARE_TOKENS,
        is_essential=True,
        needs_a_request=True,
        is_one_sequence=True,
    ),
    "batch": Recipe(
        build=_batch,
        happened=lambda seen: seen.mixed_steps,
        trigger="only when requests share a batch",
        conflicts={"max_num_seqs": 1},
    ),
    "chunked": Recipe(
        build=_chunked,
        happened=lambda seen: seen.split_prefills,
        trigger="only when a prefill is split",
        conflicts={"enable_chunked_prefill": False},
        turned_on_by="enable_chunked_prefill",
    ),
    "prefix": Recipe(
        build=_prefix,
        happened=lambda seen: seen.cached_tokens,
        trigger="only after a hit in the prefix cache",
        tokens=lambda inputs: 2 * LARGEST_BLOCK + _SPARE_TOKENS if inputs.is_hybrid else MAX_TOKENS,
        needs=lambda _: {"enable_prefix_caching": True},
        conflicts={"enable_prefix_caching": False},
        turned_on_by="enable_prefix_caching",
    ),
    "reuse": Recipe(
        build=_reuse,
        happened=lambda seen: seen.reused_blocks,
        trigger="only when a request reuses freed blocks or is preempted",
    ),
    "long": Recipe(
        build=_long,
        happened=lambda seen: seen.tokens > _PROMPT_TOKENS + _DECODE_STEPS,
        trigger="only in a long sequence",
        tokens=_long_tokens,
        starts_apart=lambda inputs: lengths.rope_depends_on_length(inputs.fields),
        is_one_sequence=True,
    ),
    "speculative": Recipe(
        build=_speculative,
        happened=lambda seen: seen.accepted_drafts and seen.rejected_drafts and seen.draftless_steps,
        trigger="only with speculative decoding",
        needs=_for_drafts,
        starts_apart=lambda _: True,
        conflicts={"speculative_config": None},
        turned_on_by="speculative_config",
        obstacle=_drafts_in_a_pipeline,
    ),
    "image": Recipe(
        build=_image,
        happened=lambda seen: seen.images,
        trigger="only with an image",
        tokens=lambda inputs: inputs.image.inputs["input_ids"].shape[1] + _SPARE_TOKENS,
        needs=_for_images,
        starts_apart=lambda _: True,
        needs_a_tower=True,
        conflicts={"language_model_only": True, "skip_tokenizer_init": True},
    ),
    "lora": Recipe(
        build=_lora,
        happened=lambda seen: seen.adapters,
        trigger="only with a LoRA adapter",
        needs=_for_adapters,
        starts_apart=lambda _: True,
        conflicts={"enable_lora": False, "max_num_seqs": 1, "max_loras": 1},
        turned_on_by="enable_lora",
        obstacle=_adapters_in_float32,
    ),
    "reload": _RELOAD,
    "overwrite": replace(
        _RELOAD,
        build=lambda inputs: replace(_reload(inputs), name="overwrite", overwrites=True),
        trigger="only when an adapter is reloaded under its old name and from its old path",
    ),
}
