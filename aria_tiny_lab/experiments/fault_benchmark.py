"""Does the diagnosis find injected faults and leave harmless changes alone, and do the usual checks?"""

import copy
from collections.abc import Iterable
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from aria_tiny_lab.diagnosis.diagnose import diagnose
from aria_tiny_lab.diagnosis.top5 import greedy_replies, passes_top5
from aria_tiny_lab.faults.cases import CASES, LOGIC, NOISE, RANKS, Case, CaseWorker
from aria_tiny_lab.faults.subjects import LAYERS, subject
from aria_tiny_lab.models.products import Float32Products
from aria_tiny_lab.parallel.ranks import Host, Ranks
from aria_tiny_lab.progress import progress
from aria_tiny_lab.provenance import DTYPES
from aria_tiny_lab.tracing.recorder import record_by
from aria_tiny_lab.tracing.trace import Trace, merge_ranks
from aria_tiny_lab.verdict import Verdict

SGLANG_DEFAULT = 1e-3


def _usual_checks(reference: Any, trace: Trace) -> dict[str, Any]:
    """Against the reference run on the same tokens in the same dtype, which is how these checks are used."""
    honest = record_by(reference, trace.input_ids, None, 0, by_role=trace._roles is not None)._tensors
    ours, theirs = honest["logits"], trace._tensors["logits"]
    try:
        torch.testing.assert_close(theirs, ours)
        close = True
    except AssertionError:
        close = False
    pairs = [
        (honest[key].float(), t.float()) for key, t in trace._tensors.items() if key in honest and t.is_floating_point()
    ]
    distances = [(x - y).square().sum() / (x.square().sum() + y.square().sum()) for x, y in pairs if x.shape == y.shape]
    distance = torch.stack(distances).nan_to_num(1).max().item() if ours.shape == theirs.shape else 1.0
    top5 = all(map(passes_top5, greedy_replies(ours), greedy_replies(theirs)))
    return {"assert_close_alarm": not close, "distance": distance, "top5_alarm": not top5}


def _one_run(case: Case, model: Any, layer: int, ids: Tensor, ranks: Ranks) -> dict[str, Any] | None:
    results: list[Any] = ranks.call("run", case.name, layer, ids) if case.parallel else [case.run(model, layer, ids)]
    if results[0] is None:
        return None
    trace, place = merge_ranks([trace for trace, _ in results]), results[0][1]
    reference = case.reference(model, layer)
    report = diagnose(reference, trace)
    there = report.table[(report.table["place"] + ".").str.startswith(f"{place}.")]
    placed = report.location == place or f"{report.location}.".startswith(f"{place}.")
    row = {"expected": str(case.verdict), "place": place, "verdict": str(report.verdict), "location": report.location}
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
                    with Float32Products(keep=False):
                        row = _one_run(case, model, (number + seed) % LAYERS, ids, ranks)
                    if row:
                        rows.append({"model": name, "dtype": dtype, "case": case.name, "seed": seed} | row)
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
        "relative error, SGLang's default": runs["distance"] > SGLANG_DEFAULT,
        "relative error, best threshold for each dtype": runs["distance"] > tuned,
        "vLLM's top-5 rule": runs["top5_alarm"],
    }
    columns = f"faults flagged (of {faulty.sum()})", f"false alarms (of {(~faulty).sum()})"
    return pd.DataFrame(
        [(a[faulty].sum(), a[~faulty].sum()) for a in alarms.values()], pd.Index(alarms, name="check"), columns
    )
