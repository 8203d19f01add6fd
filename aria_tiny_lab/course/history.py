"""What one release of vLLM makes of the models whose history the book tells."""

from collections.abc import Mapping

from aria_tiny_lab.course.bench import Bench
from aria_tiny_lab.diagnosis.report import Row
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.processes.ranks import reason_of
from aria_tiny_lab.runs.bisect import CANNOT_RUN
from aria_tiny_lab.runs.loop import is_fallback

SUBJECTS = {"cohere2": 1, "aria": 2}  # each stand-in, with its TP size


def _outcome(vllm: Bench, model: str, tp: int) -> Row:
    try:
        report = vllm.check(model, tp=tp, workloads=["single"])
    except LabError as error:
        return {"verdict": CANNOT_RUN, "place": None, "cause": reason_of(error), "error": None, "code": None}
    return {
        "verdict": str(report.verdict),
        "place": report.location,
        "cause": report.cause,
        "error": float(report.table["error"].max()),
        "code": "transformers'" if is_fallback(report.provenance["vllm_class"]) else "vLLM's own",
    }


def history_rows(release: str, subjects: Mapping[str, int]) -> list[Row]:
    with Bench(release) as vllm:
        return [{"model": name, "release": release} | _outcome(vllm, name, tp) for name, tp in subjects.items()]
