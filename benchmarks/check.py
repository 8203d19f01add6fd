"""`check --tiny --tp 2` and `bisect` from a cold process, beside the time that importing that vLLM alone takes."""

import json

from measure import Measured, measure

from aria_tiny_lab.vllm_engine import releases
from aria_tiny_lab.vllm_engine.engine import TESTED
from aria_tiny_lab.vllm_engine.runtime import choose_runtime

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SINGLE = ("--workload", "single")
WAYS = {"single, torch": SINGLE, "single, triton": (*SINGLE, "--kernels", "triton"), "every workload": ()}


def bare_import(version: str) -> float:
    overlay = choose_runtime(version, None).overlay
    first = f"import sys; sys.path.insert(0, {str(overlay)!r}); " if overlay else ""
    return measure("-c", first + "from vllm import LLM").seconds


def show(name: str, run: Measured, unit: float, unit_name: str) -> None:
    print(f"{name}: {run.seconds:.0f} s, {run.seconds / unit:.2f} {unit_name}, {run.peak_gib:.1f} GiB", flush=True)


def bisect(*arguments: object) -> tuple[str, Measured]:
    run = measure("-m", "aria_tiny_lab", "bisect", *arguments, "--json", statuses=(1,))
    found = json.loads(run.output)
    return f"bisect, {len(found['rows'])} releases tried, changed in {found['changed_in']}", run


def main() -> None:
    for version in releases.published():
        choose_runtime(str(version), None)  # fetched before any clock starts
    checks = {}
    for version in (TESTED, str(releases.NEWEST_TESTED)):
        floor = min(bare_import(version) for _ in range(2))
        for name, way in WAYS.items():
            checks[name] = measure("-m", "aria_tiny_lab", "check", MODEL, "--tiny", "--tp", 2, "--vllm", version, *way)
            show(f"{version}, {name}", checks[name], floor, "imports")
    small = "tiny-aria", "--tiny", "--tp", 2, *SINGLE
    one = measure("-m", "aria_tiny_lab", "check", *small, "--vllm", releases.NEWEST_TESTED)
    show(*bisect(*small), one.seconds, "checks of the same kind")
    show(*bisect("tiny-aria", "--tp", 2), checks["single, torch"].seconds, "tiny checks")


if __name__ == "__main__":
    main()
