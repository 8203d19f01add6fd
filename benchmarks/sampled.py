"""Measure the gap between the sampled logprobs of sound 16-bit runs, and how often each planted fault is named.

A rollout decodes with a cache, and a trainer scores the same tokens in one pass. Rollouts are slow on a CPU, so one
pool of them serves all seeds: a seed picks 8 of its sequences, and draws a fresh token at each of their positions.
"""

import argparse
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aria_tiny_lab import Report
from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.core.models.features import has_experts
from aria_tiny_lab.core.models.hub import DONOR
from aria_tiny_lab.core.models.products import Float32Products
from aria_tiny_lab.core.models.texts import PASSAGES, PROMPTS
from aria_tiny_lab.tool.logprobs.sampled import compare_sampled_logprobs
from aria_tiny_lab.tool.logprobs.sampled_gaps import UNCERTAIN

POOLS = {DONOR: 48, "ibm-granite/granite-3.1-1b-a400m-instruct": 24}
SEEDS, BATCH, TOKENS = 100, 8, 32
Processor = Callable[[Tensor], Tensor]


def prompt(tokenizer: Any, number: int) -> str:
    """Chats take turns with the openings of passages."""
    if number % 2:
        return " ".join(PASSAGES[number // 2 % 8].split()[: 6 + number // 16 % 8])
    chat = [{"role": "system", "content": "Help."}, {"role": "user", "content": PROMPTS[number // 2 % 8]}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)


def forward(model: Any, ids: Tensor, mask: Tensor, **options: Any) -> Any:
    positions = (mask.cumsum(1) - 1).clamp_min(0)[:, -ids.shape[1] :]
    return model(ids, attention_mask=mask, position_ids=positions, **options)


def draw(logprobs: Tensor, count: int, generator: torch.Generator) -> Tensor:
    totals = logprobs.exp().cumsum(-1)
    return torch.searchsorted(totals, torch.rand(len(totals), count, generator=generator) * totals[:, -1:])


def pool(name: str, sequences: int, seed: int) -> dict[str, Tensor]:
    """The logits of the rollout and of two trainers, each [sequences, tokens, vocabulary]."""
    checkpoint, generator = resolve(name), torch.Generator().manual_seed(seed)
    model = checkpoint.load(torch.bfloat16)
    model.config._experts_implementation = "eager"  # the one that Float32Products reaches
    texts = [prompt(checkpoint.tokenizer, number) for number in range(sequences)]
    batch = checkpoint.tokenizer(
        texts, padding=True, padding_side="left", add_special_tokens=False, return_tensors="pt"
    )
    ids, mask, new, cache, steps = batch.input_ids, batch.attention_mask, batch.input_ids, None, []
    with Float32Products():
        for _ in range(TOKENS):
            output = forward(model, new, mask, past_key_values=cache, logits_to_keep=1)
            cache = output.past_key_values
            steps.append(output.logits[:, -1])
            new = draw(steps[-1].float().log_softmax(-1), 1, generator)
            ids, mask = torch.cat([ids, new], 1), torch.cat([mask, torch.ones_like(new)], 1)
        narrow = forward(model, ids[:, :-1], mask[:, :-1], logits_to_keep=TOKENS).logits
    model = checkpoint.load(torch.float32)
    wide = forward(model, ids[:, :-1], mask[:, :-1], logits_to_keep=TOKENS).logits
    return {"rollout": torch.stack(steps, 1), "bfloat16": narrow, "float32": wide}


def top_k(logits: Tensor) -> Tensor:
    return logits.masked_fill(logits < logits.topk(50).values[:, -1:], -torch.inf)


def top_p(logits: Tensor) -> Tensor:
    """A top-p of 0.9, within the 1,000 likeliest tokens."""
    probabilities = logits.softmax(-1)
    best = probabilities.topk(1000).values
    last = (best.cumsum(-1) - best < 0.9).sum(-1, keepdim=True) - 1
    return logits.masked_fill(probabilities < best.gather(1, last), -torch.inf)


def at(temperature: float) -> Processor:
    return lambda logits: logits / temperature


def sampled(trainer: Tensor, rollout: Tensor, in_trainer: Processor, in_rollout: Processor) -> np.ndarray:
    """Both sides' logprobs of tokens that the rollout draws, [2, sequences, tokens, seeds]."""
    generator, sequences = torch.Generator().manual_seed(1), []
    for scored, decoded in zip(trainer, rollout, strict=False):
        sides = in_trainer(scored.float()).log_softmax(-1), in_rollout(decoded.float()).log_softmax(-1)
        tokens = draw(sides[1], SEEDS, generator)
        sequences.append(torch.stack([side.gather(1, tokens) for side in sides]))
    return torch.stack(sequences, 1).numpy()


def outcome(report: Report) -> str:
    return report.cause_kind or str(report.verdict)


def outcomes(logprobs: np.ndarray, moe: bool, spoil: Callable[..., np.ndarray] | None = None) -> dict[str, int]:
    """The rollout is the candidate in half of the seeds, and the reference in the others."""
    counts: Counter[str] = Counter()
    for seed in range(SEEDS):
        random = np.random.default_rng(seed)
        trainer, rollout = logprobs[..., seed][:, random.choice(logprobs.shape[1], BATCH, replace=False)]
        rollout = spoil(rollout, random) if spoil else rollout
        sides = (trainer, rollout) if seed % 2 else (rollout, trainer)
        counts[outcome(compare_sampled_logprobs(*sides, moe=moe))] += 1
    return dict(counts.most_common())


def noisier(size: float | np.ndarray) -> Callable[..., np.ndarray]:
    """Adds noise to each token's log-odds, as an error in the logits does."""

    def spoil(logprobs: np.ndarray, random: np.random.Generator) -> np.ndarray:
        odds = logprobs - np.log(1e-12 - np.expm1(logprobs)) + size * random.standard_normal(logprobs.shape)
        return -np.logaddexp(0, -odds)

    return spoil


RAMP, ONE_ROW = np.linspace(0, 1, TOKENS), np.eye(BATCH)[3, :, None]
PLANTED = {
    "a shift by one token": lambda logprobs, _: np.roll(logprobs, 1, axis=1),
    "an offset of 0.05": lambda logprobs, _: logprobs - 0.05,
    "an offset of 0.01": lambda logprobs, _: logprobs - 0.01,
    "a drift that grows to 0.3": lambda logprobs, _: logprobs - 0.3 * RAMP,
    "noise that grows to 0.5": noisier(0.5 * RAMP),
    "one sequence lower by 0.3": lambda logprobs, _: logprobs - 0.3 * ONE_ROW,
    "one sequence with noise of 1": noisier(ONE_ROW),
    "one sequence with noise of 0.3": noisier(0.3 * ONE_ROW),
    "noise of 0.2 everywhere": noisier(0.2),
    "noise of 0.1 everywhere": noisier(0.1),
}
SETTINGS = {
    "sound, both at a temperature of 0.7": (at(0.7), at(0.7)),
    **{f"a temperature of {value} in the rollout": (at(1), at(value)) for value in (0.95, 0.9, 0.7, 0.3)},
    "a temperature of 0.9 in the trainer": (at(0.9), at(1)),
    "a top-p of 0.9": (at(1), top_p),
    "a top-k of 50": (at(1), top_k),
}


def gaps_in_words(logprobs: np.ndarray) -> str:
    sizes, uncertain = np.abs(logprobs[1] - logprobs[0]), logprobs.min(0) < UNCERTAIN
    by_sequence = (sizes * uncertain).sum((1, 2)) / uncertain.sum((1, 2))
    return (
        f"mean {sizes.mean():.2g}, of uncertain tokens {sizes[uncertain].mean():.2g}, in the worst sequence "
        f"{by_sequence.max():.2g}; 99th percentile {np.quantile(sizes, 0.99):.2g}, largest {sizes.max():.2g}"
    )


def judge(logits: dict[str, Tensor], moe: bool) -> None:
    sound = {dtype: sampled(logits[dtype], logits["rollout"], at(1), at(1)) for dtype in ("bfloat16", "float32")}
    for dtype, logprobs in sound.items():
        print(f"  sound, with a trainer in {dtype}: {outcomes(logprobs, moe)}; {gaps_in_words(logprobs)}")
    for name, processors in SETTINGS.items():
        print(f"  {name}: {outcomes(sampled(logits['bfloat16'], logits['rollout'], *processors), moe)}")
    for name, spoil in PLANTED.items():
        print(f"  {name}: {outcomes(sound['bfloat16'], moe, spoil)}", flush=True)


def speed() -> None:
    """In processor time, which other work on the machine disturbs less."""
    program = "import time; start = time.process_time(); import torch; print(time.process_time() - start)"
    importing = float(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)
    random = np.random.default_rng(0)
    reference = -random.exponential(size=(1000, 1000))
    for name, candidate in {"sound": noisier(0.04)(reference, random), "faulty": noisier(1)(reference, random)}.items():
        start = time.process_time()
        compare_sampled_logprobs(reference, candidate)
        seconds = time.process_time() - start
        print(f"a million {name} tokens: {seconds:.2f} s, which is {seconds / importing:.2f} of `import torch`")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pool-seed", type=int, default=1, help="the limits were set on the rollouts of seed 0")
    pool_seed = parser.parse_args().pool_seed
    torch.set_grad_enabled(False)
    speed()
    for name, sequences in POOLS.items():
        print(name)
        judge(pool(name, sequences, pool_seed), has_experts(resolve(name).text_config))
