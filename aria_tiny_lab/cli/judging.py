"""The commands that give a verdict. `compare` on two files must start quickly, so each imports only what it needs."""

from argparse import Namespace
from dataclasses import asdict

from aria_tiny_lab.cli.output import Result
from aria_tiny_lab.cli.prompt_files import read_prompts
from aria_tiny_lab.diagnosis.report import Report
from aria_tiny_lab.errors import positive_seconds
from aria_tiny_lab.verdict import Verdict

STATUS = {Verdict.NOISE: 0, Verdict.PRECISION: 1, Verdict.LOGIC: 1, Verdict.INCONCLUSIVE: 3}


def result_of(report: Report, saving: bool) -> Result:
    data = {
        "verdict": report.verdict,
        "location": report.location,
        "site": report.site,
        "cause": report.cause,
        "cause_kind": report.cause_kind,
        "cause_numbers": report.cause_numbers,
        "trigger": report.trigger,
        "notes": report.notes,
        "workloads": list(map(asdict, report.workloads)),
        "coverage": asdict(report.coverage),
        "provenance": report.provenance,
    }
    result = Result(repr(report).split("\n"), data, status=STATUS[report.verdict])
    if saving:
        result.tables = {"table": report.table}
        result.markdown = report.markdown
        result.figure = None if report.table.empty else report.figure
    return result


def compare(options: Namespace) -> Result:
    from aria_tiny_lab.runs.compare import compare

    timeout = positive_seconds(options.timeout, "--timeout")
    text = read_prompts([options.text]) if options.text else None
    report = compare(
        options.a, options.b, text, options.model, options.dtype, timeout, quantised=options.quantised, moe=options.moe
    )
    return result_of(report, bool(options.out))
