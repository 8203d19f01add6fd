"""Does the diagnosis find injected faults and leave harmless changes alone, and do the usual checks?"""

import copy
from collections.abc import Iterable
from functools import lru_cache

import pandas as pd
import torch
from torch import Tensor

from aria_tiny_lab.core.devices import DTYPES
from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.processes.ranks import Host, Ranks
from aria_tiny_lab.core.progress import progress
from aria_tiny_lab.core.traces.merge import collect
from aria_tiny_lab.core.traces.sites import Pairing
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.course.faults.catalogue import CASES, RANKS, CaseWorker, quick_products, record_as_engine, run_case
from aria_tiny_lab.course.faults.fault import LOGIC, NOISE, InModel
from aria_tiny_lab.course.faults.subjects import LAYERS, subject
from aria_tiny_lab.incidents.rms_norm.upstream_test import failing_prompts
from aria_tiny_lab.tool.diagnose import diagnose
from aria_tiny_lab.tool.findings import Verdict
from aria_tiny_lab.tool.recording.recorder import record
from aria_tiny_lab.tool.report import Row

SGLANG_DEFAULT = 1e-3


def _is_close(got: Tensor, expected: Tensor) -> bool:
    try:
        torch.testing.assert_close(got, expected)
    except AssertionError:
        return False
    return True


def _worst_distance(baseline: Trace, trace: Trace) -> float:
    """SGLang's measure, at the value where it is largest."""
    if baseline.output("logits").shape != trace.output("logits").shape:
        return 1.0
    distances = []
    for key in baseline.rows.keys() & trace.rows.keys():
        x, y = baseline.as_batch(key)[0], trace.as_batch(key)[0]
        if y.is_floating_point() and x.shape == y.shape:
            x, y = x.float(), y.float()
            distances.append((x - y).square().sum() / (x.square().sum() + y.square().sum()))
    return torch.stack(distances).nan_to_num(1).max().item()


@lru_cache(maxsize=2)
def _sound_run(reference: Model, ids: tuple[tuple[int, ...], ...], pairing: Pairing) -> Trace:
    """Many cases leave the decoded tokens as they were, and so can share one."""
    if pairing == Pairing.BY_NAME:
        return record(reference, torch.tensor(ids))
    return record_as_engine(reference, torch.tensor(ids), 0)


def _usual_checks(reference: Model, trace: Trace) -> Row:
    """Against the reference run on the same tokens in the same dtype, which is how these checks are used."""
    baseline = _sound_run(reference, tuple(map(tuple, trace.input_ids.tolist())), trace.pairing)
    expected, got = baseline.output("logits"), trace.output("logits")
    return {
        "assert_close_alarm": not _is_close(got, expected),
        "distance": _worst_distance(baseline, trace),
        "top5_alarm": any(failing_prompts(expected, got)),
    }


def _run_on_ranks(case: InModel, layer: int, ids: Tensor, ranks: Ranks) -> tuple[Trace, str | None] | None:
    results = ranks.call("run", case.name, layer, ids)
    if results[0] is None:
        return None
    files, places = zip(*results, strict=True)
    return collect(files), places[0]


def _one_run(case: InModel, model: Model, layer: int, ids: Tensor, ranks: Ranks) -> Row | None:
    result = _run_on_ranks(case, layer, ids, ranks) if case.parallel else run_case(case, model, layer, ids)
    if result is None:
        return None
    trace, place = result
    reference = case.reference(model, layer)
    report = diagnose(reference, trace)
    there = report.table[(report.table["place"] + ".").str.startswith(f"{place}.")]
    placed = report.location == place or f"{report.location}.".startswith(f"{place}.")
    row: Row = {
        "expected": str(case.verdict),
        "place": place,
        "verdict": str(report.verdict),
        "location": report.location,
    }
    row |= {"cause": report.cause, "right": placed and report.verdict == case.verdict}
    row |= {"error": there["error"].max(), "floor": there["floor"].max()}
    return row | _usual_checks(reference, trace)


def run_cases(names: Iterable[str], seed: int = 0, dtypes: Iterable[str] = DTYPES) -> pd.DataFrame:
    """One row for each model, dtype and case that applies to them."""
    rows = []
    with Host([CaseWorker.__module__, "transformers.modeling_utils"]) as host, host.ranks(RANKS, CaseWorker) as ranks:
        for name in progress(list(names), "Injecting faults", unit="model"):
            original, ids = subject(name, seed)
            for dtype in dtypes:
                model = copy.deepcopy(original).to(DTYPES[dtype])
                ranks.call("hold", model)
                for number, case in enumerate(CASES.values()):
                    with quick_products(model):
                        row = _one_run(case, model, (number + seed) % LAYERS, ids, ranks)
                    if row:
                        rows.append({"model": name, "dtype": dtype, "case": case.name, "seed": seed} | row)
    _sound_run.cache_clear()
    runs = pd.DataFrame(rows)
    # A fault's true size is its error in float32, where rounding adds almost nothing to it.
    sizes = runs[runs["dtype"] == "float32"].set_index(["model", "case"])["error"].rename("size")
    runs = runs.join(sizes, on=["model", "case"])
    return runs.assign(under_floor=(runs["expected"] == LOGIC) & ~runs["right"] & (runs["size"] < runs["floor"]))


def _best_threshold(runs: pd.DataFrame) -> float:
    faulty = runs["expected"] != NOISE
    return min(sorted(runs["distance"]), key=lambda limit: ((runs["distance"] > limit) != faulty).sum())


def scores(runs: pd.DataFrame) -> pd.DataFrame:
    """For each check, how many faults it flags and how many harmless runs."""
    faulty = runs["expected"] != NOISE
    tuned = runs["dtype"].map({dtype: _best_threshold(part) for dtype, part in runs.groupby("dtype")})
    alarms = {
        "diagnose": ~runs["verdict"].isin([NOISE, Verdict.INCONCLUSIVE]),
        "torch.testing.assert_close on the logits": runs["assert_close_alarm"],
        "squared distance, SGLang's default limit": runs["distance"] > SGLANG_DEFAULT,
        "squared distance, best limit for each dtype": runs["distance"] > tuned,
        "vLLM's top-5 rule": runs["top5_alarm"],
    }
    columns = f"faults flagged (of {faulty.sum()})", f"false alarms (of {(~faulty).sum()})"
    return pd.DataFrame(
        [(a[faulty].sum(), a[~faulty].sum()) for a in alarms.values()], pd.Index(alarms, name="check"), columns
    )
