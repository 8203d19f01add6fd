"""`aria-lab compare` on two files against `import torch`, and how `assert_logprobs_agree` grows with its input."""

import json
import statistics
import tempfile
import timeit
from pathlib import Path

import torch
from measure import measure

from aria_tiny_lab import assert_logprobs_agree


def seconds_for(sequences: int, positions: int) -> float:
    a = (3 * torch.randn(sequences, positions, 8000, generator=torch.Generator().manual_seed(0))).bfloat16()
    b = (a.float() * 1.002).bfloat16()
    return min(timeit.repeat(lambda: assert_logprobs_agree(a, b), number=1, repeat=3))


if __name__ == "__main__":
    tops = [{f"token {rank}": -0.37 - 0.731 * rank for rank in range(20)}] * 500
    logprobs = {"tokens": ["token 0"] * 500, "token_logprobs": [-0.37] * 500, "top_logprobs": tops}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "replies.json")
        file.write_text(json.dumps({"choices": [{"logprobs": logprobs}]}))
        pairs = [
            (measure("-m", "aria_tiny_lab", "compare", file, file), measure("-c", "import torch")) for _ in range(5)
        ]
    compare, imports = (statistics.median(run.seconds for run in runs) for runs in zip(*pairs, strict=True))
    print(f"compare on 500 positions: {compare:.2f} s, {compare / imports:.2f} of `import torch`")
    base = seconds_for(4, 128)
    print(f"ten times the sequences: {seconds_for(40, 128) / base:.1f} times as long")
    print(f"sequences ten times as long: {seconds_for(4, 1280) / base:.1f} times as long")
