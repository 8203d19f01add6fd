"""The loop of every check: record workloads in a live engine, diagnose each, and make one report of them.

The two halves are apart so that the ranks can go before the reference is loaded.
"""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from aria_tiny_lab.diagnosis.coverage import Coverage
from aria_tiny_lab.diagnosis.diagnose import diagnose
from aria_tiny_lab.diagnosis.report import Report, WorkloadVerdict
from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.processes.engine import LiveEngine
from aria_tiny_lab.processes.run_config import RunConfig
from aria_tiny_lab.runs.workloads import RECIPES
from aria_tiny_lab.tracing.trace import Trace
from aria_tiny_lab.verdict import Verdict

_BY_GRAVITY = (Verdict.NOISE, Verdict.INCONCLUSIVE, Verdict.PRECISION, Verdict.LOGIC)


def record_workloads(live: LiveEngine, names: Sequence[str]) -> dict[str, Trace]:
    return {name: live.record(RECIPES[name].build(live.config.checkpoint)) for name in names}


def load_reference(config: RunConfig) -> Model:
    return config.checkpoint.load(config.dtype, attn_implementation="eager")


def judge_workloads(reference: Model, traces: dict[str, Trace], required: bool = True) -> Report:
    """The gravest workload's report, with every workload's verdict, table and coverage.

    One that did not happen is inconclusive. Unless it was `required`, that leaves the whole verdict alone.
    """
    reports = {name: diagnose(reference, trace) for name, trace in traces.items()}
    missed = [name for name, report in reports.items() if not RECIPES[name].happened(report.coverage)]
    missed = [name for name in missed if reports[name].verdict == Verdict.NOISE]
    lead = replace(max(reports.values(), key=lambda report: _BY_GRAVITY.index(report.verdict)))
    for name in missed:
        reports[name].verdict = Verdict.INCONCLUSIVE
    if missed and required and not lead.verdict.is_fault:
        lead.verdict = Verdict.INCONCLUSIVE

    lead.workloads = [WorkloadVerdict(name, report.verdict, report.location) for name, report in reports.items()]
    lead.coverage = sum((report.coverage for report in reports.values()), Coverage())
    lead.table = pd.concat([report.table.assign(workload=name) for name, report in reports.items()], ignore_index=True)
    verdicts = "; ".join(f"{name}, {report.verdict}" for name, report in reports.items())
    lead.notes = [*lead.notes, f"Workloads: {verdicts}."]
    lead.notes += [f"The engine's own record does not show that the workload {name} happened." for name in missed]
    return lead


def is_fallback(vllm_class: str) -> bool:
    """Whether vLLM ran transformers' code through its Transformers backend, which it does without being asked."""
    return ".transformers." in vllm_class
