"""Re-create real, silent faults of vLLM's: `check` must find each where it existed, and be clean once it is fixed.

Each result is saved as it comes, so a run that is interrupted goes on where it stopped.
"""

import argparse
import datetime
import json
import tempfile
import time
from pathlib import Path

import fault_results
from fault_case import SIDES, Case, Fields, Side, all_cases
from patched_vllm import patched

from aria_tiny_lab import check
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.models.checkpoint import Checkpoint
from aria_tiny_lab.models.tiny import random_model


def _model_options(case: Case, folder: Path) -> Fields:
    """`tiny` makes the weights, unless the fault lies in how a file or an adapter goes with them."""
    folder.mkdir()
    config_file = folder / "config.json"
    config_file.write_text(json.dumps(case.model_config))
    if not case.claims and not case.adapter:
        return {"model": folder, "tiny": True}
    model = random_model(Checkpoint(case.name, folder).config)
    model.save_pretrained(folder)
    config_file.write_text(json.dumps(case.model_config | case.claims))
    return {"model": folder}


def _vllm_options(side: Side, folder: Path) -> Fields:
    if not side.edits:
        return {"vllm": side.vllm}
    edits = [(edit["file"], edit["old"], edit["new"]) for edit in side.edits]
    return {"python": patched(side.vllm, edits, folder)}


def _check(case: Case, side: Side) -> Fields:
    with tempfile.TemporaryDirectory(prefix="aria-lab-") as scratch:
        options = _model_options(case, Path(scratch, case.name)) | _vllm_options(side, Path(scratch, "vllm"))
        report = check(**options, **case.check, find_trigger=False)
    return {
        "verdict": report.verdict,
        "location": report.location,
        "cause": report.cause,
        "workloads": {workload.name: workload.verdict for workload in report.workloads},
        "vllm_class": report.provenance["vllm_class"],
        "versions": report.provenance["versions"],
        "device": report.provenance["device"],
    }


def measure(case: Case, side: str) -> Fields:
    start = time.perf_counter()
    try:
        measured = _check(case, getattr(case, side))
    except LabError as error:
        measured = {"verdict": fault_results.DID_NOT_RUN, "error": str(error)}
    return measured | {"date": datetime.date.today().isoformat(), "seconds": round(time.perf_counter() - start)}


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
    for case in cases:
        for side in SIDES:
            if arguments.again or fault_results.verdict(case, side) == fault_results.DID_NOT_RUN:
                measured = measure(case, side)
                fault_results.save(case, side, measured)
                print(f"{case.name}, {side}: {measured.get('error', measured['verdict'])}", flush=True)
    print(fault_results.summary(cases), fault_results.table(cases), sep="\n\n")


if __name__ == "__main__":
    main()
