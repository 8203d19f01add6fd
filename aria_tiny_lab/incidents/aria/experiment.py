"""How coherent is the model at each TP size, as released and with the fix?"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from aria_tiny_lab.core.devices import device_name, parse_dtype
from aria_tiny_lab.core.dtypes import dtype_name
from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.checkpoint import Checkpoint, resolve
from aria_tiny_lab.core.models.prompts import decode, encode, own_or_random
from aria_tiny_lab.core.models.texts import PASSAGES, PROMPTS
from aria_tiny_lab.core.processes.engine import Engine, LiveEngine, RunConfig
from aria_tiny_lab.core.progress import progress
from aria_tiny_lab.core.versions import provenance
from aria_tiny_lab.incidents.aria.engine import LabEngine
from aria_tiny_lab.incidents.aria.fix import set_fixed
from aria_tiny_lab.incidents.aria.weights import check_weights
from aria_tiny_lab.vllm_engine.engine import VllmEngine

DEFAULT_SIZES = (1, 2, 4, 8)
_ENGINES: dict[str, Callable[[], Engine]] = {"lab": LabEngine, "vllm": VllmEngine}
_BLOCKS = 8  # the spread is the range over this many equal blocks of the text
_RANDOM_PROMPT, _RANDOM_PASSAGE = 8, 64  # tokens, for a model with no tokenizer


@dataclass(frozen=True)
class _Texts:
    prompts: list[list[int]]  # to complete
    passages: list[list[int]]  # to score
    new_tokens: int

    @property
    def longest(self) -> int:
        return max(max(map(len, self.passages)) + 1, max(map(len, self.prompts)) + self.new_tokens)


def _encoded(checkpoint: Checkpoint, prompts: Sequence[str] | None, text: str | None, new_tokens: int) -> _Texts:
    if new_tokens < 1:
        raise LabError(f"The number of new tokens must be at least 1, not {new_tokens}.")
    if prompts:
        starts = [encode(checkpoint, prompt, "prompt", spare=new_tokens) for prompt in prompts]
    else:
        starts = own_or_random(checkpoint, PROMPTS, _RANDOM_PROMPT)
    if text is None:
        passages = own_or_random(checkpoint, PASSAGES, _RANDOM_PASSAGE, seed=1)
    else:
        passages = [encode(checkpoint, text.strip(), "text", at_least=2)]
    return _Texts(starts, passages, new_tokens)


def _default_sizes(
    engine: Engine, checkpoint: Checkpoint, dtype: torch.dtype | None, tokens: int
) -> tuple[list[int], list[str]]:
    """Those that can run, and why each of the others cannot."""
    sizes, reasons = [], []
    for tp in DEFAULT_SIZES:
        try:
            engine.require_fit(engine.configure(checkpoint, tp, dtype, tokens))
            if engine.device(2) != engine.device(max(tp, 2)):
                raise LabError(f"TP={tp} needs {tp} GPUs. Ask for it by name to run every size on the CPU.")
            sizes.append(tp)
        except LabError as error:
            reasons.append(str(error))
    if not sizes:
        raise LabError(reasons[0])
    return sizes, [f"Skipped: {reason}" for reason in reasons]


def _fits(engine: Engine, config: RunConfig) -> bool:
    try:
        engine.require_fit(config)
    except LabError:
        return False
    return True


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
        if name == "perplexity":
            figures = figures.exp()
        summary |= dict(zip((name, f"{name}_low", f"{name}_high"), figures.tolist(), strict=True))
    return summary


def _both_variants(live: LiveEngine, texts: _Texts, baseline: list[Tensor]) -> Iterator[dict[str, object]]:
    """An empty `baseline` is filled with the fixed model's logprobs."""
    for variant in ("fixed", "released"):
        live.apply(set_fixed, fixed=variant == "fixed")
        scores = live.score_all(texts.passages)
        if not baseline:
            baseline += scores
        per_token = [_per_token(*each) for each in zip(scores, baseline, texts.passages, strict=True)]
        completions = [decode(live.config.checkpoint, ids) for ids in live.generate(texts.prompts, texts.new_tokens)]
        row = {"tp": live.config.tp, "variant": variant, "text": completions[0]}
        yield row | _summary(torch.cat(per_token, 1)) | {"completions": completions}


def divisible(engine: Engine, name: str | Path, tps: Sequence[int]) -> Checkpoint:
    """The model, whose weights are fetched only once its config has shown that it can run at these sizes."""
    engine.require_division(resolve(name, weights=False), *tps)
    return resolve(name)


def new_engine(name: str) -> Engine:
    if not isinstance(name, str) or name not in _ENGINES:
        raise LabError(f"Unknown engine {name!r}. Use {' or '.join(_ENGINES)}.")
    return _ENGINES[name]()


def _opened(engine: Engine | str) -> AbstractContextManager[Engine]:
    """An engine that is named is started here and closed afterwards. One that is handed in is left open."""
    if isinstance(engine, Engine):
        return nullcontext(engine)
    return new_engine(engine)


def sweep(
    engine: Engine | str = "lab",
    checkpoint: Checkpoint | str | Path = "tiny-aria",
    tps: Sequence[int] | None = None,
    dtype: torch.dtype | str | None = None,
    prompts: Sequence[str] | None = None,
    text: str | None = None,
    new_tokens: int = 24,
) -> pd.DataFrame:
    """Run a model at each TP size, as released and with the fix. The engine and the model can be given by name.

    There is one row for each size and variant. `attrs` holds the provenance, the prompts and notes for the reader.
    """
    if tps is not None and not (isinstance(tps, Collection) and all(isinstance(tp, Integral) for tp in tps)):
        raise LabError(f"The TP sizes must be a list of whole numbers, such as [1, 2, 4], not {tps!r}.")
    if isinstance(prompts, str):
        raise LabError("The prompts must be a list of texts. Put a single prompt in a list.")
    sizes = [] if tps is None else [int(tp) for tp in tps]
    chosen_dtype = None if dtype is None else parse_dtype(dtype)
    with _opened(engine) as opened:
        model = checkpoint if isinstance(checkpoint, Checkpoint) else divisible(opened, checkpoint, sizes)
        return _sweep(opened, model, sizes, chosen_dtype, _encoded(model, prompts, text, new_tokens))


def _sweep(
    engine: Engine, checkpoint: Checkpoint, tps: Sequence[int], dtype: torch.dtype | None, texts: _Texts
) -> pd.DataFrame:
    if checkpoint.config.model_type == "aria":
        check_weights(checkpoint)
    sizes, notes = (sorted(set(tps)), []) if tps else _default_sizes(engine, checkpoint, dtype, texts.longest)
    config = engine.configure(checkpoint, sizes[-1], dtype, texts.longest)  # every size runs on the largest's device
    for tp in sizes:
        engine.require_fit(replace(config, tp=tp))
    baseline_tp = 1 if _fits(engine, replace(config, tp=1)) else sizes[0]
    if baseline_tp != 1:
        notes.append(f"TP=1 does not fit, so agreement and KL are against the fixed model at TP={baseline_tp}.")

    rows: list[dict[str, object]] = []
    baseline: list[Tensor] = []
    bar = progress(sorted({baseline_tp, *sizes}), engine.name, unit="size")
    for tp in bar:
        bar.set_description(f"{engine.name}: TP={tp}")
        with engine.launch(replace(config, tp=tp)) as live:
            has_bug = live.apply(set_fixed)
            if tp in sizes:
                rows += _both_variants(live, texts, baseline)
            else:
                baseline = live.score_all(texts.passages)
    if not has_bug:
        notes.append("This engine does not reduce this model's shared experts twice, so the fix changes nothing.")

    device = device_name(config.device)
    table = pd.DataFrame(rows).assign(engine=engine.name, device=device)
    table = table.sort_values(["tp", "variant"], ascending=[True, False], ignore_index=True)
    about = provenance(device, checkpoint.label, dtype_name(config.dtype), 0, engine.kernels, engine=engine.name)
    about["versions"] |= engine.versions
    table.attrs = {
        "provenance": about,
        "prompts": [decode(checkpoint, ids) for ids in texts.prompts],
        "baseline_tp": baseline_tp,
        "scored_tokens": sum(len(ids) - 1 for ids in texts.passages),
        "notes": notes + engine.notes,
    }
    return table
