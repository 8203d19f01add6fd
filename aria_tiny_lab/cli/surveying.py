"""`aria-lab survey`: a check of every architecture that vLLM shares with transformers."""

import difflib
import hashlib
import json
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aria_tiny_lab.cli.checking import settings_from
from aria_tiny_lab.cli.judging import STATUS
from aria_tiny_lab.cli.output import Result
from aria_tiny_lab.core.errors import LabError, one_line, positive_seconds
from aria_tiny_lab.core.files import cache_dir, require_writable
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.findings import Verdict
from aria_tiny_lab.tool.survey.architectures import Architecture, shared_architectures
from aria_tiny_lab.tool.survey.results import Results, Row, group_of
from aria_tiny_lab.vllm_engine.arguments import require_known

if TYPE_CHECKING:
    from aria_tiny_lab.vllm_engine.engine import VllmEngine

_BACKEND = "In vLLM's Transformers backend, transformers' code is partly compared with itself."
_STAND_INS = "Each model is a shrunken stand-in with random weights, so a fault need not touch a published checkpoint."


def _chosen(names: list[str], engine: "VllmEngine") -> list[Architecture]:
    assert engine.runtime.folder
    shared = {architecture.name: architecture for architecture in shared_architectures(engine.runtime.folder)}
    for name in names:
        if name not in shared:
            advice = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, shared, 1))
            raise LabError(f"vLLM {engine.runtime.version} and transformers share no architecture {name!r}.{advice}")
    return [shared[name] for name in dict.fromkeys(names or shared)]


def _cached_file(about: dict[str, Any]) -> Path:
    digest = hashlib.sha256(json.dumps(about, sort_keys=True).encode()).hexdigest()
    return cache_dir("surveys") / f"{digest[:16]}.json"


def _line(row: Row) -> str:
    line = f"{row['architecture']:24} {row['verdict']}"
    if row["transformers_backend"]:
        line += " (Transformers backend)"
    if row["location"]:
        line += f" at {row['location']}"
    if why := row["cause"] or row["reason"]:
        line += f": {one_line(why, 160)}"
    if row["control"]:
        line += f" With its known causes out of play: {row['control']['verdict']}."
    return line


def _counts(rows: list[Row]) -> dict[str, dict[str, int]]:
    groups = sorted({group_of(row) for row in rows})
    return {group: Counter(str(row["verdict"]) for row in rows if group_of(row) == group) for group in groups}


def _result(rows: list[Row], about: dict[str, Any], notes: list[str]) -> Result:
    import pandas as pd

    counts, verdicts = _counts(rows), {Verdict(row["verdict"]) for row in rows}
    notes = [_STAND_INS, *notes]
    if any(row["transformers_backend"] for row in rows):
        notes.insert(0, _BACKEND)
    lines = [*map(_line, rows), ""]
    for group, count in counts.items():
        lines.append(f"{group}: {', '.join(f'{number} {verdict}' for verdict, number in count.items())}")
    gravest = next((each for each in verdicts if each.is_fault), None) or max(verdicts, key=STATUS.__getitem__)
    table = pd.DataFrame(rows)
    for column in ("workloads", "left_out", "control"):
        table[column] = table[column].map(json.dumps)
    data = {"rows": rows, "counts": counts, "notes": notes, "provenance": about}
    return Result(lines + notes, data, status=STATUS[gravest], tables={"rows": table})


def _settings(given: Namespace) -> Settings:
    if given.lora is not None:
        raise LabError("One adapter cannot fit every architecture. Leave out --lora: each gets random adapters.")
    if given.tp < 1:
        raise LabError(f"The TP size must be at least 1, not {given.tp}.")
    if given.jobs is not None and given.jobs < 1:
        raise LabError(f"--jobs must be at least 1, not {given.jobs}.")
    if given.results:
        if given.results.is_dir():
            raise LabError(f"{given.results} is a folder. Name the file for the results.")
        require_writable(given.results.parent)
    return settings_from(Namespace(**vars(given) | {"model": "", "tiny": True}))


def survey(given: Namespace) -> Result:
    settings, timeout = _settings(given), positive_seconds(given.timeout, "--timeout")
    from aria_tiny_lab.tool.check.run import engine_for
    from aria_tiny_lab.tool.survey.jobs import default_jobs, run_survey
    from aria_tiny_lab.tool.survey.survey import PRELOAD, survey_provenance

    with engine_for(settings, PRELOAD) as engine:
        require_known(settings.engine_args, engine.runtime.folder)
        chosen, about = _chosen(given.architectures, engine), survey_provenance(engine, settings)
        results = Results.resume(given.results or _cached_file(about), about)
        done = {name for name, row in results.rows.items() if not given.retry or row["verdict"] != Verdict.INCONCLUSIVE}
        waiting = [architecture for architecture in chosen if architecture.name not in done]
        run_survey(
            engine, settings, waiting, results, timeout, given.jobs or default_jobs(engine, settings, len(waiting))
        )
    notes = list(engine.notes)
    if earlier := len(chosen) - len(waiting):
        notes.append(f"{earlier} of these results were measured earlier, and read from {results.path}.")
    if not given.results:  # a finished survey must not answer for the next one
        results.path.unlink(missing_ok=True)
    return _result([results.rows[architecture.name] for architecture in chosen], about, notes)
