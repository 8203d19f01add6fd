"""The one assembly of a check's report, whether its traces were recorded just now or come from a file."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.processes.engine import RunConfig
from aria_tiny_lab.core.progress import phase
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.tool.check.adapter_faults import with_adapter_findings
from aria_tiny_lab.tool.check.bug_report import bug_report
from aria_tiny_lab.tool.check.honoured import with_model_coverage
from aria_tiny_lab.tool.check.inputs import Inputs
from aria_tiny_lab.tool.check.own_request import ask_own_server, with_stages
from aria_tiny_lab.tool.check.run import Run
from aria_tiny_lab.tool.check.scope import run_provenance, run_summary, with_scope
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.check.workloads import RECIPES
from aria_tiny_lab.tool.diagnose import diagnose
from aria_tiny_lab.tool.diagnosis.wording import listed
from aria_tiny_lab.tool.findings import BY_GRAVITY, Coverage, Finding, Verdict, doubt
from aria_tiny_lab.tool.quantisation.checking import with_original
from aria_tiny_lab.tool.report import Report, WorkloadVerdict
from aria_tiny_lab.vllm_engine.recording import Recording


@dataclass(frozen=True)
class Recorded:
    """All that a report is made from, besides the reference."""

    settings: Settings
    config: RunConfig
    inputs: Inputs
    traces: dict[str, Trace]  # by workload, the simplest first
    summary: dict[str, Any]
    provenance: dict[str, Any]

    @classmethod
    def of(cls, run: Run, recording: Recording) -> Self:
        recording.require_a_trace()
        summary, provenance = run_summary(run, recording), run_provenance(run, recording)
        if run.settings.requests:
            summary["exchanges"] = ask_own_server(run.engine, run.settings, run.config, run.inputs)
        return cls(run.settings, run.config, run.inputs, recording.traces, summary, provenance)


@dataclass(frozen=True)
class Least:
    """The least run that is known to show a fault."""

    config: RunConfig
    workload: str
    verdict_at_tp_1: Verdict | None
    trigger: str | None = None
    notes: Sequence[str] = ()


def _did_not_happen(name: str) -> Finding:
    return doubt("not exercised", f"The engine's own record does not show that the workload {name} happened.")


def _verdicts_in_words(verdicts: dict[str, Verdict]) -> list[str]:
    sentences = []
    for verdict in dict.fromkeys(verdicts.values()):
        names = [name for name in verdicts if verdicts[name] == verdict]
        subject = f"workloads {listed(names)}" if len(names) > 1 else f"workload {names[0]}"
        sentences.append(f"The {subject} gave: {verdict}.")
    return sentences


def _judge(name: str, reference: Model, trace: Trace) -> Report:
    with phase(f"Judging the workload {name}"):
        return with_adapter_findings(diagnose(reference, trace), reference, trace)


def judge_workloads(reference: Model, traces: dict[str, Trace], required: bool | Collection[str] = True) -> Report:
    """The gravest workload's report, with every workload's verdict, table and coverage.

    One that did not happen is inconclusive. Unless it is `required`, that leaves the whole verdict alone.
    """
    reports = {name: _judge(name, reference, trace) for name, trace in traces.items()}
    clean = [name for name in reports if name in RECIPES and not reports[name].findings]
    missed = {name: _did_not_happen(name) for name in clean if not RECIPES[name].happened(reports[name].coverage)}
    lead = max(reports.values(), key=lambda report: BY_GRAVITY.index(report.verdict))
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


def report_on(recorded: Recorded, reference: Model, narrow: Callable[[Report], Least] | None = None) -> Report:
    """`narrow` looks for the least run that shows a fault, which takes a live engine."""
    settings, traces = recorded.settings, recorded.traces
    simplest = next(iter(traces.values()))
    report = judge_workloads(reference, traces, recorded.summary["asked"])
    shown_by = lead_workload(report) if report.verdict.is_fault else next(iter(traces))
    least = Least(recorded.config, shown_by, report.verdict if settings.tp == 1 else None)
    if report.verdict.is_fault and narrow:
        least = narrow(report)
        report = replace(report, trigger=least.trigger).adding(remarks=least.notes)
    if not settings.tiny:
        report = with_original(report, reference, settings.original, simplest)
    report = with_model_coverage(report, recorded.config.checkpoint, reference, traces)
    if exchanges := recorded.summary.get("exchanges"):
        report = with_stages(report, exchanges, recorded.config, traces.get("lora"), reference)
    provenance = recorded.provenance | {"verdict_at_tp_1": least.verdict_at_tp_1}
    report = with_scope(report, recorded.summary, provenance, simplest)
    return replace(report, markdown=bug_report(report, settings, recorded.inputs, least.config, least.workload))
