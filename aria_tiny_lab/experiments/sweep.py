"""How coherent is the model at each TP size, as released and with the fix?"""

from collections.abc import Sequence

import pandas as pd
import torch
from torch import Tensor

from aria_tiny_lab.engines.base import Engine
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.models.checkpoint import Checkpoint
from aria_tiny_lab.models.prompts import PASSAGES, PROMPTS, decode, encode, own_or_random
from aria_tiny_lab.progress import progress
from aria_tiny_lab.provenance import device_name, dtype_name, provenance

DEFAULT_SIZES = (1, 2, 4, 8)
_BLOCKS = 8  # the spread is the range over this many equal blocks of the text


def _per_token(logprobs: Tensor, baseline: Tensor, ids: list[int]) -> Tensor:
    """[3, tokens - 1]: surprise, agreement with the baseline's first choice, and KL(baseline ‖ this) in nats."""
    surprise = -logprobs[range(len(ids) - 1), ids[1:]]
    agrees = logprobs.argmax(-1) == baseline.argmax(-1)
    kl = (baseline.exp() * (baseline - logprobs)).sum(-1).clamp_min(0)
    return torch.stack([surprise, agrees, kl]).double()


def _summary(per_token: Tensor) -> dict[str, float]:
    summary: dict[str, float] = {}
    for name, values in zip(("perplexity", "top1_agreement", "kl"), per_token, strict=True):
        blocks = torch.stack([block.mean() for block in values.tensor_split(min(_BLOCKS, len(values)))])
        figures = torch.stack([values.mean(), blocks.min(), blocks.max()])
        figures = figures.exp() if name == "perplexity" else figures
        summary |= dict(zip((name, f"{name}_low", f"{name}_high"), figures.tolist(), strict=True))
    return summary


def _choose_sizes(
    engine: Engine, checkpoint: Checkpoint, asked: Sequence[int] | None, dtype: torch.dtype | None, tokens: int
) -> tuple[list[int], list[str]]:
    """The sizes to run, and why any default size was skipped. A size that was asked for is never skipped."""
    sizes, skipped = [], []
    on_several_gpus = engine.device(2) != "cpu"
    for tp in sorted(set(asked or DEFAULT_SIZES)):
        try:
            with engine.on_one_device(asked or ()):
                engine.require_fit(checkpoint, tp, dtype or checkpoint.default_dtype(engine.device(tp)), tokens)
            if not asked and on_several_gpus and engine.device(tp) == "cpu":
                raise LabError(f"TP={tp} needs {tp} GPUs. Ask for it by name to run every size on the CPU.")
            sizes.append(tp)
        except LabError as error:
            if asked:
                raise
            skipped.append(error)
    if not sizes:
        raise skipped[0]
    return sizes, [f"Skipped: {error}" for error in skipped]


def _baseline_size(engine: Engine, checkpoint: Checkpoint, sizes: list[int], dtype: torch.dtype, tokens: int) -> int:
    """TP=1, unless the model is too large for one device."""
    try:
        with engine.on_one_device(sizes):
            engine.require_fit(checkpoint, 1, dtype, tokens)
    except LabError:
        return sizes[0]
    return 1


def sweep(
    engine: Engine,
    checkpoint: Checkpoint,
    tps: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    prompts: Sequence[str] | None = None,
    text: str | None = None,
    new_tokens: int = 24,
) -> pd.DataFrame:
    """One row for each TP and variant. `attrs` holds the provenance, the prompts and notes for the reader."""
    if new_tokens < 1:
        raise LabError(f"The number of new tokens must be at least 1, not {new_tokens}.")
    starts = [encode(checkpoint, prompt, "prompt", spare=new_tokens) for prompt in prompts or ()]
    starts = starts or own_or_random(checkpoint, PROMPTS, length=8)
    if text is None:
        passages = own_or_random(checkpoint, PASSAGES, length=64, seed=1)
    else:
        passages = [encode(checkpoint, text.strip(), "text", at_least=2)]
    tokens = max(max(map(len, passages)) + 1, max(map(len, starts)) + new_tokens)
    sizes, notes = _choose_sizes(engine, checkpoint, tps, dtype, tokens)
    device = engine.device(max(sizes))
    dtype = dtype or checkpoint.default_dtype(device)
    first = _baseline_size(engine, checkpoint, sizes, dtype, tokens)
    if first != 1:
        notes.append(f"TP=1 does not fit, so agreement and KL are against the fixed model at TP={first}.")

    rows, baseline = [], None
    for tp in (bar := progress(sorted({first, *sizes}), engine.name, unit="size")):
        bar.set_description(f"{engine.name}: TP={tp}")
        with engine.on_one_device(sizes), engine.start(checkpoint, tp, dtype, tokens) as running:
            for variant in ("fixed", "released"):
                has_bug = running.set_fixed(variant == "fixed")
                scores = [running.score(ids) for ids in passages]
                baseline = baseline or scores
                if tp not in sizes:
                    break
                per_token = torch.cat([_per_token(*each) for each in zip(scores, baseline, passages, strict=True)], 1)
                texts = [decode(checkpoint, ids) for ids in running.generate(starts, new_tokens)]
                where = {"engine": engine.name, "device": device_name(device)}
                row = {"tp": tp, "variant": variant, "text": texts[0], **_summary(per_token), "completions": texts}
                rows.append(row | where)
    if not has_bug:
        notes.append("This engine does not reduce this model's shared experts twice, so the fix changes nothing.")

    table = pd.DataFrame(rows).sort_values(["tp", "variant"], ascending=[True, False], ignore_index=True)
    about = provenance(device_name(device), checkpoint.label, dtype_name(dtype), 0, engine.kernels, engine=engine.name)
    table.attrs = {
        "provenance": about,
        "prompts": [decode(checkpoint, ids) for ids in starts],
        "baseline_tp": first,
        "scored_tokens": sum(len(ids) - 1 for ids in passages),
        "notes": notes + engine.notes,
    }
    return table
