"""Sound requests with random settings in real vLLM, which must all be clean, and what `--request` adds to a check."""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from measure import measure

from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.core.models.hub import DONOR
from aria_tiny_lab.core.progress import progress
from aria_tiny_lab.tool.compare import compare
from aria_tiny_lab.vllm_engine.engine import VllmEngine

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
import talking

REQUESTS, ALONE, CONTEXT, PAIRS = 200, 20, 256, 2
CHAT = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 16}


def false_alarms(scratch: Path) -> None:
    """A fault or a stage that is not judged, in any one request, shows in the report of the file that holds it.

    The first few are also sent alone. The tool then asks for over 100 further draws, which a CPU takes long to give.
    """
    model, file = talking.write_model(scratch / "model"), scratch / "requests.jsonl"
    lines = [json.dumps(talking.random_request(seed)) for seed in range(REQUESTS)]
    with VllmEngine() as engine, engine.serve(resolve(model), 1, torch.float32, tokens=CONTEXT) as server:
        file.write_text("\n".join(lines))
        together = compare(model, server.url, request=file)
        print(f"{REQUESTS} sound requests in one file: {together}", flush=True)
        verdicts: Counter[str] = Counter()
        for line in progress(lines[:ALONE], "Sending each alone", unit="request"):
            file.write_text(line)
            verdicts[str(compare(model, server.url, request=file).verdict)] += 1
    print(f"The first {ALONE}, each alone: {dict(verdicts)}")


def cost(scratch: Path) -> None:
    check = "-m", "aria_tiny_lab", "check", DONOR, "--tiny"
    for _ in range(PAIRS):
        single = measure(*check, "--workload", "single").seconds
        print(f"--workload single: {single:.1f} s")
        for temperature in (0, 0.7):
            (scratch / "chat.json").write_text(json.dumps(CHAT | {"temperature": temperature}))
            request = measure(*check, "--request", scratch / "chat.json").seconds
            print(f"  --request at a temperature of {temperature}: {request:.1f} s, ratio {request / single:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for part in (false_alarms, cost):
            if part.__name__ in (sys.argv[1:] or [part.__name__]):
                part(Path(folder))
