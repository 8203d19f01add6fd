"""Run both incidents and `check` on this machine's own device, and write one file of results.

Each step is a command in a process of its own, so one that crashes or hangs costs only itself.
"""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.version import Version

from aria_tiny_lab.core.devices import device_for, device_name, gpu_count, rocm_architecture
from aria_tiny_lab.core.errors import one_line, printable
from aria_tiny_lab.core.files import DATA, atomic_path
from aria_tiny_lab.core.versions import has_aiter, provenance, version_of
from aria_tiny_lab.vllm_engine.engine import why_not

ROOT = Path(__file__).resolve().parent.parent
REPORT = ROOT / "_build" / "hardware-report.json"
_STEP_SECONDS = 3600  # AITER compiles its kernels on first use
_ROUNDING_KL = 1e-5  # nats; on a CPU the fixed model gives under 1e-7, and the released one over 0.1
_SHORT_SWEEP = "--tp 1 2 --dtype float32 --new-tokens 4"
_ARIA_MENDED_IN = Version("0.34.0")  # which serves Aria through the Transformers backend
_MOST_DIFFERING = 5e-5  # of the elements; the chip's reciprocal root is not exact, and the interpreter's is
AGREES, DIFFERS, FAILED, SKIPPED = "as the book says", "not as the book says", "failed", "skipped"


@dataclass(frozen=True)
class Step:
    name: str
    command: list[str]  # after `python -m`
    agrees: Callable[[Any], bool]  # given the command's JSON
    skipped: str | None = None  # why it cannot run here
    environment: dict[str, str] = field(default_factory=dict)


def _lab(options: str, *more: object) -> list[str]:
    return ["aria_tiny_lab", *options.split(), *map(str, more), "--json"]


def _only_released_is_wrong(result: Any) -> bool:
    kl = {(row["variant"], row["tp"]): row["kl"] for row in result["rows"]}
    return kl["fixed", 2] < _ROUNDING_KL < kl["released", 2]


def _neither_is_wrong(result: Any) -> bool:
    return all(row["kl"] < _ROUNDING_KL for row in result["rows"])


def _vllm_has_arias_bug() -> bool:
    return Version(Version(version_of("vllm") or "0").base_version) < _ARIA_MENDED_IN


def _has_the_interpreters_bits(result: Any) -> bool:
    counts = result["kernels"]["aiter"]["against_interpreted"]
    return counts["differing"] <= _MOST_DIFFERING * counts["compared"]


def _gives_the_published_cells(result: Any) -> bool:
    return result["published_cells"] == 20


def _gives(verdict: str, cause: str = "") -> Callable[[Any], bool]:
    return lambda result: result["verdict"] == verdict and cause in (result["cause"] or "")


def steps() -> Iterator[Step]:
    no_gpu = None if gpu_count() else "there is no GPU"
    no_aiter = None if rocm_architecture() and has_aiter() else "it needs a ROCm GPU and AITER"
    no_mi300 = no_aiter or (None if rocm_architecture() == "gfx942" else "AITER truncates on gfx942 alone")
    no_vllm, no_sharded_vllm = why_not(device_for(1)), why_not(device_for(2))
    drift, sound = "drift --published-input --kernel", DATA / "survey" / "mixtral"

    yield Step("doctor", _lab("doctor"), lambda result: result["kernels"]["torch"]["available"])
    yield Step("Aria in the lab's engine", _lab(f"sweep {_SHORT_SWEEP}"), _only_released_is_wrong)
    aria_in_vllm = _only_released_is_wrong if _vllm_has_arias_bug() else _neither_is_wrong
    yield Step("Aria in vLLM", _lab(f"sweep --engine vllm {_SHORT_SWEEP}"), aria_in_vllm, no_sharded_vllm)
    yield Step("drift, emulated", _lab(drift, "truncate"), _gives_the_published_cells)
    yield Step("drift in compiled Triton", _lab(drift, "triton-truncate"), _gives_the_published_cells, no_gpu)
    yield Step("drift in AITER", _lab(drift, "aiter"), _gives_the_published_cells, no_mi300)
    yield Step("AITER against its interpreted code", _lab("doctor --build"), _has_the_interpreters_bits, no_mi300)
    check_aria = _lab("check tiny-aria --tiny --tp 2 --dtype float32")
    if _vllm_has_arias_bug():
        doubled = _gives("logic bug", "shared_experts counted 2.00 times")
        yield Step("check finds Aria's bug", check_aria, doubled, no_sharded_vllm)
    else:
        yield Step(
            "check passes Aria, which this vLLM has mended", check_aria, _gives("rounding noise"), no_sharded_vllm
        )
    for dtype in ("float32", "bfloat16"):
        command = _lab("check --tiny --dtype", dtype, sound)
        without_aiter = {"VLLM_ROCM_USE_AITER": "0"}
        yield Step(f"check passes a sound model in {dtype}", command, _gives("rounding noise"), no_vllm, without_aiter)
    yield Step(
        "check finds AITER's truncation",
        _lab("check --tiny --dtype bfloat16", sound),
        _gives("precision defect", "truncation"),
        no_mi300 or no_vllm,
        {"VLLM_ROCM_USE_AITER": "1", "VLLM_ROCM_USE_AITER_RMSNORM": "1"},
    )
    tests = ["pytest", "-q", "-m", "gpu", "--tb=short"]
    yield Step("the GPU tests", tests, lambda result: result["status"] == 0, no_gpu)


def _output_of(step: Step) -> tuple[int, str, str]:
    command, pipe = [sys.executable, "-m", *step.command], subprocess.PIPE
    environment = os.environ | step.environment
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=pipe, stderr=pipe, errors="replace") as process:
        try:
            out, err = process.communicate(timeout=_STEP_SECONDS)
        finally:
            process.terminate()  # not a kill, so that it ends its own ranks
    return process.returncode, out, err


def run_step(step: Step) -> dict[str, Any]:
    entry: dict[str, Any] = {"step": step.name, "command": step.command, "environment": step.environment}
    if step.skipped:
        return entry | {"outcome": SKIPPED, "reason": step.skipped}
    start = time.monotonic()
    try:
        status, out, err = _output_of(step)
    except subprocess.TimeoutExpired:
        return entry | {"outcome": FAILED, "reason": f"it did not end in {_STEP_SECONDS} s"}
    entry["seconds"] = round(time.monotonic() - start)
    try:
        result = json.loads(out) if "--json" in step.command else {"status": status, "output": out}
        outcome = AGREES if step.agrees(result) else DIFFERS
    except (ValueError, LookupError, TypeError):
        reason = err.rpartition("aria-lab: ")[2][-2000:].strip()
        return entry | {"outcome": FAILED, "reason": f"status {status}: {reason}"}
    about = result.get("provenance", {})
    return entry | {"outcome": outcome, "device": about.get("device"), "notes": result.get("notes"), "result": result}


def _summary(entry: dict[str, Any]) -> str:
    where = f", on {entry['device']}" if entry.get("device") else ""
    why = f" ({one_line(entry['reason'], 200)})" if "reason" in entry else ""
    return printable(f"{entry['step']}: {entry['outcome']}{where}{why}")


def main() -> int:
    entries = []
    for step in steps():
        entries.append(run_step(step))
        print(_summary(entries[-1]), flush=True)
    about = provenance(device_name(device_for()), gpus=gpu_count(), architecture=rocm_architecture())
    document = json.dumps({"format_version": 1, "provenance": about, "steps": entries}, indent=1)
    REPORT.parent.mkdir(exist_ok=True)
    with atomic_path(REPORT) as partial:  # it may be shared, so it names no folder of the user's
        partial.write_text(document.replace(f"{ROOT}/", "").replace(f"{Path.home()}/", "~/") + "\n")
    outcomes = Counter(entry["outcome"] for entry in entries)
    print("; ".join(f"{count} {outcome}" for outcome, count in outcomes.items()) + f". The results are in {REPORT}")
    return int(bool(outcomes[DIFFERS] or outcomes[FAILED]))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
