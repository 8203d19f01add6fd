"""The commands that run a model in vLLM. Each has vLLM imported in its host process while it imports torch itself."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from aria_tiny_lab.cli.judging import STATUS, result_of
from aria_tiny_lab.cli.output import Result
from aria_tiny_lab.cli.prompt_files import read_prompts
from aria_tiny_lab.runs.options import Options
from aria_tiny_lab.verdict import Verdict
from aria_tiny_lab.vllm_engine.arguments import require_usable
from aria_tiny_lab.vllm_engine.hosts import importing_early

if TYPE_CHECKING:
    from aria_tiny_lab.runs.bisect import Bisection

_DIFF_LINES = 60  # on the screen


def options_of(given: Namespace) -> Options:
    engine_args = dict(given.engine_arg or ())
    require_usable(engine_args)
    run = given.model, given.tp, given.dtype, given.tiny, engine_args, given.workload or ()
    return Options(*run, given.vllm, given.python, given.kernels, given.ep, given.pp, given.lora, given.original)


@contextmanager
def _starting(options: Options) -> Iterator[None]:
    """Options that the model's config may rule out must pass first."""
    if (
        options.original
        or options.ep
        or options.pp > 1
        or options.engine_args
        or {"image", "lora"} & set(options.asked)
    ):
        yield
        return
    with importing_early(options.vllm, options.python):
        yield


def check(given: Namespace) -> Result:
    options = options_of(given)
    with _starting(options):
        from aria_tiny_lab.runs.check import check_in
        from aria_tiny_lab.runs.setup import engine_for

        with engine_for(options) as engine:
            return result_of(check_in(engine, options), bool(given.out))


def record(given: Namespace) -> Result:
    options = options_of(given)
    from aria_tiny_lab.runs.split import record_to_file

    trace = record_to_file(options, given.trace)
    assert trace.run
    account, names = trace.run["check"], list(dict.fromkeys(request.workload for request in trace.requests))
    lines = [f"Recorded {', '.join(names)} in {given.trace}. Judge it with `aria-lab diagnose`."]
    lines += [f"Not recorded: {name}, since {why}." for name, why in (account["skipped"] | account["crashed"]).items()]
    data = {"trace": str(given.trace), "workloads": names, "notes": lines[1:], "provenance": trace.provenance}
    return Result(lines, data)


def diagnose(given: Namespace) -> Result:
    prompts = read_prompts(given.text or ())
    from aria_tiny_lab.runs.split import diagnose_file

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
    options = options_of(given)
    import pandas as pd

    from aria_tiny_lab.runs import bisect as bisecting

    found = bisecting.bisect(options, given.between)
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
