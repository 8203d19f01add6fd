"""The loop of every check: record workloads in a live engine, diagnose each, and make one report of them.

The two halves are apart so that the ranks can go before the reference is loaded.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from aria_tiny_lab.diagnosis.coverage import Coverage
from aria_tiny_lab.diagnosis.diagnose import diagnose
from aria_tiny_lab.diagnosis.findings import Finding, doubt
from aria_tiny_lab.diagnosis.report import Report, WorkloadVerdict
from aria_tiny_lab.diagnosis.wording import listed
from aria_tiny_lab.models.checkpoint import Model
from aria_tiny_lab.processes.run_config import RunConfig
from aria_tiny_lab.runs.material import Material
from aria_tiny_lab.runs.workloads import RECIPES
from aria_tiny_lab.tracing.trace import Trace
from aria_tiny_lab.verdict import Verdict
from aria_tiny_lab.vllm_engine.engine import LiveVllm

_BY_GRAVITY = (Verdict.NOISE, Verdict.INCONCLUSIVE, Verdict.PRECISION, Verdict.LOGIC)


def record_workloads(live: LiveVllm, names: Sequence[str]) -> dict[str, Trace]:
    """Those that take only tokens, in an engine that was started with what they need."""
    material = Material(live.config.checkpoint, block_tokens=live.block_tokens())
    return {name: live.record(RECIPES[name].build(material)) for name in names}


def load_reference(config: RunConfig) -> Model:
    return config.checkpoint.load(config.dtype, attn_implementation="eager")


def _did_not_happen(name: str) -> Finding:
    return doubt("not exercised", f"The engine's own record does not show that the workload {name} happened.")


def _verdicts_in_words(verdicts: dict[str, Verdict]) -> list[str]:
    sentences = []
    for verdict in dict.fromkeys(verdicts.values()):
        names = [name for name in verdicts if verdicts[name] == verdict]
        subject = f"workloads {listed(names)}" if len(names) > 1 else f"workload {names[0]}"
        sentences.append(f"The {subject} gave: {verdict}.")
    return sentences


def judge_workloads(reference: Model, traces: dict[str, Trace], required: bool | Collection[str] = True) -> Report:
    """The gravest workload's report, with every workload's verdict, table and coverage.

    One that did not happen is inconclusive. Unless it is `required`, that leaves the whole verdict alone.
    """
    reports = {name: diagnose(reference, trace) for name, trace in traces.items()}
    clean = [name for name in reports if name in RECIPES and not reports[name].findings]
    missed = {name: _did_not_happen(name) for name in clean if not RECIPES[name].happened(reports[name].coverage)}
    lead = max(reports.values(), key=lambda report: _BY_GRAVITY.index(report.verdict))
    reports |= {name: reports[name].adding(finding) for name, finding in missed.items()}

    verdicts = {name: report.verdict for name, report in reports.items() if name not in missed}
    lead = lead.adding(remarks=_verdicts_in_words(verdicts))
    for name, finding in missed.items():
        is_required = required is True or name in (required or ())
        lead = lead.adding(finding) if is_required else lead.adding(remarks=[str(finding.sentence)])
    coverage = sum((report.coverage for report in reports.values()), Coverage())
    return replace(
        lead,
        workloads=[WorkloadVerdict(name, report.verdict, report.location) for name, report in reports.items()],
        coverage=coverage + Coverage(not_exercised=[f"the workload {name}" for name in missed]),
        rows=[row | {"workload": name} for name, report in reports.items() for row in report.rows],
    )


def lead_workload(report: Report) -> str:
    """The one whose place and cause the report gives: the simplest with its verdict."""
    return next(row.name for row in report.workloads if row.verdict == report.verdict)


def is_fallback(vllm_class: str) -> bool:
    """Whether vLLM ran transformers' code through its Transformers backend, which it does without being asked."""
    return ".transformers." in vllm_class
