"""One sweep, three ways: a fresh vllm.LLM for each TP size, the lab's vLLM engine, and the lab's own engine.

The work is TP 1, 2 and 4, released and fixed, with one 24-token completion and one short text each.
"""

import json
import math
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from measure import measure

PROMPT = "The capital of France is"
TEXT = (
    "The river rose through the night, and by morning the lower town was under water. "
    "Engineers opened the old spillway, and the level began to fall before noon."
)
SIZES = (1, 2, 4)


def stock(folder: str, tp: int) -> None:
    """vLLM as its documentation starts it, with spawned workers. The plugin is only what lets it run on a CPU."""
    from vllm import LLM, SamplingParams

    from aria_tiny_lab.incidents.aria import set_fixed

    llm = LLM(
        folder,
        tensor_parallel_size=tp,
        dtype="float32",
        enforce_eager=True,
        max_model_len=512,
        max_num_batched_tokens=512,
        max_num_seqs=4,
        kv_cache_memory_bytes=2**27,
        enable_prefix_caching=False,
        language_model_only=True,
        worker_cls="aria_tiny_lab.vllm_engine.cpu.worker.CpuWorker",
    )
    for fixed in (False, True):
        llm.apply_model(partial(set_fixed, fixed=fixed))
        text = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=24), use_tqdm=False)[0].outputs[0].text
        scored = llm.generate(TEXT, SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0), use_tqdm=False)[0]
        values = [at[i].logprob for i, at in zip(scored.prompt_token_ids[1:], scored.prompt_logprobs[1:], strict=True)]
        print("ROW", json.dumps({"text": text, "perplexity": math.exp(-sum(values) / len(values))}), flush=True)


def main() -> None:
    from aria_tiny_lab.core.models.checkpoint import resolve
    from aria_tiny_lab.core.processes.ranks import loopback_environment
    from aria_tiny_lab.vllm_engine.cpu import ENVIRONMENT
    from aria_tiny_lab.vllm_engine.probe import RENDEZVOUS

    folder, results = resolve("tiny-aria").folder, {}
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "text").write_text(TEXT)
        for engine in ("vllm", "lab"):
            options = "--engine", engine, "--tp", *SIZES, "--prompt", PROMPT, "--text", Path(scratch, "text"), "--json"
            run = measure("-m", "aria_tiny_lab", "sweep", *options)
            results[f"--engine {engine}"] = run.seconds, run.peak_gib, json.loads(run.output)["rows"]
        os.environ.update(loopback_environment(), VLLM_NO_USAGE_STATS="1", OMP_NUM_THREADS="1", TMPDIR=scratch)
        os.environ.update(ENVIRONMENT, VLLM_WORKER_MULTIPROC_METHOD="spawn", VLLM_ENABLE_V1_MULTIPROCESSING="1")
        os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # apply_model pickles the fix, for our own workers
        runs = []
        for tp in SIZES:
            os.environ[RENDEZVOUS] = tempfile.mkdtemp(dir=scratch)
            runs.append(measure(__file__, folder, tp))
    rows = [json.loads(line[4:]) for run in runs for line in run.output.splitlines() if line.startswith("ROW ")]
    baseline = sum(run.seconds for run in runs)
    results = {"a fresh vllm.LLM for each TP": (baseline, max(run.peak_gib for run in runs), rows)} | results
    for name, (seconds, peak, found) in results.items():
        pairs = list(zip(found, rows, strict=True))
        gap = max(abs(ours["perplexity"] / theirs["perplexity"] - 1) for ours, theirs in pairs)
        same = sum(ours["text"] == theirs["text"] for ours, theirs in pairs)
        print(f"{name}: {seconds:.0f} s, ratio {seconds / baseline:.2f}, peak PSS {peak:.1f} GiB;", end=" ")
        print(f"{same} of {len(rows)} texts equal, perplexity within {gap:.4%}")


if __name__ == "__main__":
    stock(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main()
