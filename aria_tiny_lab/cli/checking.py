"""The commands that run a model in vLLM. Each has vLLM imported in its host process while it imports torch itself."""

from argparse import Namespace
from contextlib import nullcontext
from dataclasses import fields
from typing import TYPE_CHECKING

from aria_tiny_lab.cli.judging import STATUS, read_prompts, result_of
from aria_tiny_lab.cli.output import Result
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.findings import Verdict
from aria_tiny_lab.vllm_engine.hosts import importing_early

if TYPE_CHECKING:
    from aria_tiny_lab.tool.check.bisect import Bisection

_DIFF_LINES = 60  # on the screen


def settings_from(given: Namespace) -> Settings:
    """An option has the name of its setting."""
    named = {each.name: getattr(given, each.name) for each in fields(Settings) if hasattr(given, each.name)}
    named["engine_args"] = dict(given.engine_args or ())
    named["workloads"] = given.workloads or ()
    if given.request:
        from aria_tiny_lab.tool.request.reading import read_requests

        named["requests"] = read_requests(given.request)
    return Settings(**named)


def check(given: Namespace) -> Result:
    settings = settings_from(given)
    with nullcontext() if settings.could_be_refused else importing_early(settings.vllm, settings.python):
        from aria_tiny_lab.tool.check.check import check_in
        from aria_tiny_lab.tool.check.flags import with_flags
        from aria_tiny_lab.tool.check.run import engine_for

        with engine_for(settings) as engine:
            return result_of(check_in(engine, with_flags(engine, settings, given.flags)), bool(given.out))


def record(given: Namespace) -> Result:
    settings = settings_from(given)
    from aria_tiny_lab.tool.check.saved import record_to_file

    trace = record_to_file(settings, given.trace, given.flags)
    assert trace.run
    summary, names = trace.run["check"], list(dict.fromkeys(request.workload for request in trace.requests))
    lines = [f"Recorded {', '.join(names)} in {given.trace}. Judge it with `aria-lab diagnose`."]
    lines += [f"Not recorded: {name}, since {why}." for name, why in (summary["skipped"] | summary["crashed"]).items()]
    data = {"trace": str(given.trace), "workloads": names, "notes": lines[1:], "provenance": trace.provenance}
    return Result(lines, data)


def diagnose(given: Namespace) -> Result:
    prompts = read_prompts(given.text or ())
    from aria_tiny_lab.tool.check.saved import diagnose_file

    report = diagnose_file(given.model, given.trace, given.original, given.quantised, prompts)
    return result_of(report, bool(given.out))


def _conclusion(found: "Bisection") -> str:
    counted = [trial for trial in found.trials if trial.counts]
    if len(counted) < 2:
        return "Fewer than two releases gave a verdict, so there is nothing to compare."
    if not (found.before and found.after):
        ends = f"{counted[0].version} and {counted[-1].version} both give: {counted[0].verdict}"
        return f"No change: {ends}. A fault that came and went between them would need a narrower --between."
    word = {found.before.verdict: "Broken", found.after.verdict: "Fixed"}.get(Verdict.NOISE, "Changed")
    doubt = f", or in {', '.join(found.skipped_between)}, which gave no verdict" if found.skipped_between else ""
    return f"{word} in {found.after.version}{doubt}: {found.before.verdict} became {found.after.verdict}."


def bisect(given: Namespace) -> Result:
    settings = settings_from(given)
    import pandas as pd

    from aria_tiny_lab.tool.check import bisect as bisecting

    found = bisecting.bisect(settings, given.between)
    rows = [
        {
            "version": each.version,
            "verdict": each.verdict,
            "location": each.report and each.report.location,
            "reason": each.reason,
        }
        for each in found.trials
    ]
    lines = [_conclusion(found), ""]
    lines += [
        f"{row['version']:8} {row['verdict']}" + f" (skipped: {row['reason']})" * bool(row["reason"]) for row in rows
    ]
    sides = [found.before, found.after] if found.after else found.trials
    faulty = next((each for each in sides if each and each.report and each.report.verdict.is_fault), None)
    settled = [each for each in found.trials if each.counts and each.verdict != Verdict.INCONCLUSIVE]
    result = Result(lines, {}, status=0 if len(settled) > 1 else STATUS[Verdict.INCONCLUSIVE])
    if faulty and faulty.report:
        result = result_of(faulty.report, bool(given.out))
        result.lines = [*lines, "", f"In {faulty.version}:", *result.lines]
    diff = bisecting.model_diff(found.before, found.after) if found.before and found.after else []
    if found.after:
        result.lines += ["", *(diff[:_DIFF_LINES] or ["The model's own file did not change."])]
    if len(diff) > _DIFF_LINES:
        result.lines.append(f"... and {len(diff) - _DIFF_LINES} more lines, which --json has.")
    changed_in = found.after and found.after.version
    result.data |= {
        "rows": rows,
        "changed_in": changed_in,
        "skipped_between": found.skipped_between,
        "diff": "\n".join(diff),
    }
    result.tables["rows"] = pd.DataFrame(rows)
    return result
