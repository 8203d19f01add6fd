"""Re-create real, silent faults of vLLM's: `check` must find each where it existed, and be clean once it is fixed.

Each result is saved as it comes, so a run that is interrupted goes on where it stopped. Checks in the same vLLM share
one import of it. A patched copy holds the edits of one case only, so that no case can take the credit for another's.
"""

import argparse
import datetime
import json
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import fault_results
from fault_case import SIDES, Case, Fields, Side, all_cases

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.checkpoint import Checkpoint
from aria_tiny_lab.core.progress import quiet_transformers
from aria_tiny_lab.course.faults.in_vllm import patched
from aria_tiny_lab.tool.check.adapters import Adapter, random_adapter
from aria_tiny_lab.tool.check.check import check_in
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.tiny.tiny import random_model
from aria_tiny_lab.vllm_engine.engine import VllmEngine

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from talking import write_model

_ADAPTER_RANK = 8

Run = tuple[Case, str]  # with one of SIDES


@quiet_transformers()
def _options(case: Case, scratch: Path) -> Settings:
    """`tiny` makes the weights, unless the fault lies in how a file or an adapter goes with them."""
    folder = scratch / case.name
    if case.request:
        return Settings(write_model(folder, case.says), requests=[case.request], **case.check)
    folder.mkdir()
    config_file = folder / "config.json"
    config_file.write_text(json.dumps(case.model_config))
    has_adapter = case.adapter or case.adapter_prefix
    if not case.claims and not has_adapter:
        return Settings(folder, tiny=True, **case.check)
    config = Checkpoint(case.name, folder).config
    random_model(config).save_pretrained(folder)
    config_file.write_text(json.dumps(case.model_config | case.claims))
    if not has_adapter:
        return Settings(folder, **case.check)
    plain = random_adapter(config, _ADAPTER_RANK, seed=2)
    usual, own = case.adapter_prefix or ("", "")
    weights = {key.replace(usual, own): weight for key, weight in plain.weights.items()}
    adapter = Adapter(plain.config | case.adapter, weights)
    return Settings(folder, lora=adapter.save(scratch / "adapter"), **case.check)


def _check(engine: VllmEngine, case: Case) -> Fields:
    with tempfile.TemporaryDirectory(prefix="aria-lab-") as scratch:
        report = check_in(engine, _options(case, Path(scratch)), find_trigger=False)
    print(report, end="\n\n")
    return {
        "verdict": report.verdict,
        "location": report.location,
        "cause": report.cause,
        "workloads": {workload.name: workload.verdict for workload in report.workloads},
        "vllm_class": report.provenance["vllm_class"],
        "kernels": report.provenance["kernel_kind"],
        "versions": report.provenance["versions"],
        "device": report.provenance["device"],
    }


def measure(engine: VllmEngine, case: Case) -> Fields:
    start = time.perf_counter()
    try:
        measured = _check(engine, case)
    except LabError as error:
        print(error, end="\n\n")
        measured = {"verdict": fault_results.DID_NOT_RUN}
    return measured | {"date": datetime.date.today().isoformat(), "seconds": round(time.perf_counter() - start)}


def _engine(case: Case, side: Side, scratch: Path) -> VllmEngine:
    if not side.edits:
        return VllmEngine(case.engine_args, vllm=side.vllm)
    edits = [(edit["file"], edit["old"], edit["new"]) for edit in side.edits]
    return VllmEngine(case.engine_args, python=patched(side.vllm, edits, scratch))


def _by_engine(runs: list[Run]) -> list[list[Run]]:
    groups = defaultdict(list)
    for case, side in runs:
        groups[repr((getattr(case, side), case.engine_args))].append((case, side))
    return list(groups.values())


def _run_together(runs: list[Run]) -> None:
    first, its_side = runs[0]
    with (
        tempfile.TemporaryDirectory(prefix="aria-lab-") as scratch,
        _engine(first, getattr(first, its_side), Path(scratch)) as engine,
    ):
        for case, side in runs:
            print(f"## {case.name}, {side}", flush=True)
            fault_results.save(case, side, measure(engine, case))


def main() -> None:
    known = all_cases()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help="a file's name in fault_cases (default: all)")
    parser.add_argument("--again", action="store_true", help="run the cases that have a saved result too")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in known:
            parser.error(f"There is no case {name!r}. Use one of {', '.join(known)}.")
    cases = [known[name] for name in arguments.names or known]
    runs = [(case, side) for case in cases for side in SIDES]
    if not arguments.again:
        runs = [run for run in runs if fault_results.verdict(*run) == fault_results.DID_NOT_RUN]
    for group in _by_engine(runs):
        _run_together(group)
    fault_results.PAGE.write_text(fault_results.page_with(list(known.values())))
    print(fault_results.summary(cases), fault_results.table(cases), sep="\n\n")
    raise SystemExit(not all(map(fault_results.is_recreated, cases)))


if __name__ == "__main__":
    main()
