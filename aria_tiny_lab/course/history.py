"""What one release of vLLM makes of the models whose history the book tells."""

from collections.abc import Mapping

from aria_tiny_lab.course.bench import Bench
from aria_tiny_lab.diagnosis.report import Row
from aria_tiny_lab.runs.loop import is_fallback

SUBJECTS = {"cohere2": 1, "aria": 2}  # each stand-in, with its TP size


def history_rows(release: str, subjects: Mapping[str, int]) -> list[Row]:
    with Bench(release) as vllm:
        reports = {name: vllm.check(name, tp=tp, workloads=["single"]) for name, tp in subjects.items()}
    return [
        {
            "model": name,
            "release": release,
            "verdict": str(report.verdict),
            "place": report.location,
            "cause": report.cause,
            "error": float(report.table["error"].max()),
            "code": "transformers'" if is_fallback(report.provenance["vllm_class"]) else "vLLM's own",
        }
        for name, report in reports.items()
    ]
