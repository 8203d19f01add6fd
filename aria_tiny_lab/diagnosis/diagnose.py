"""Bug or rounding? Replay a trace twice, honestly and exactly, and judge the candidate between the two."""

import math
import re
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from aria_tiny_lab.diagnosis.causes import causes
from aria_tiny_lab.diagnosis.evidence import TOO_LARGE, Evidence
from aria_tiny_lab.diagnosis.replay import Point, Stop, paired_sites, replay
from aria_tiny_lab.diagnosis.report import Report
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.provenance import dtype_name
from aria_tiny_lab.tracing.trace import Trace, identity, sample
from aria_tiny_lab.verdict import Verdict


def _weight_gaps(reference: Any, trace: Trace) -> dict[str, float]:
    """How far the trace's few values of each weight lie from the reference's, once stored alike."""
    weights, gaps = dict(reference.named_parameters()) | {"embedding": reference.get_input_embeddings().weight}, {}
    for name, theirs in trace._samples.items():
        if name in weights and len(ours := sample(weights[name])) == len(theirs):
            ours = torch.tensor(ours).to(getattr(torch, trace._storage.get(name, dtype_name(trace.dtype)))).tolist()
            gaps[name] = math.dist(ours, theirs) / (math.hypot(*ours) or 1)
    return gaps


def _require_same_model(reference: Any, trace: Trace) -> None:
    if not isinstance(trace, Trace):
        raise LabError(f"diagnose takes a Trace from record() or Trace.load(), not {type(trace).__name__}.")
    if not isinstance(reference, nn.Module) or not hasattr(reference, "get_input_embeddings"):
        raise LabError(f"The reference must be a transformers causal language model, not {type(reference).__name__}.")
    embedding = reference.get_input_embeddings().weight  # type: ignore[operator]
    for key, ours in identity(reference.config).items():
        if ours != trace._model.get(key):
            raise LabError(
                f"The trace is from another model: its {key} is {trace._model.get(key)!r}, "
                f"and the reference's is {ours!r}."
            )
    if trace.input_ids.max() >= len(embedding):
        raise LabError("The trace is from another model: it has tokens beyond the reference's vocabulary.")
    gaps = _weight_gaps(reference, trace).values()
    if sum(gap > 0.05 for gap in gaps) > len(gaps) / 2:
        raise LabError("The trace is from another model: the architecture is the reference's, but the weights are not.")
    coarser = torch.finfo(embedding.dtype).eps > torch.finfo(trace.dtype).eps
    if coarser and sum(gap > 1e-4 for gap in gaps) > len(gaps) / 2:
        raise LabError(
            f"The reference's weights were rounded to {dtype_name(embedding.dtype)}, and the trace's were not. "
            "Load it in float32."
        )


class _Judge:
    """Observes the honest pass, then the exact one. Keeps a row for every point, and the first fault's tensors."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.honest: dict[str, Tensor] = {}
        self.scores: dict[int, Tensor] = {}
        self.rows: list[dict[str, Any]] = []
        self.first: Evidence | None = None
        self.pending: list[tuple[Evidence, dict[str, Any]]] = []

    def keep(self, point: Point) -> None:
        same = point.ours.dtype == point.theirs.dtype and torch.equal(point.ours, point.theirs)
        self.honest[point.key] = point.theirs if same else point.ours.clone()
        self.scores |= {serial: scores for serial, scores, _ in point.choices}

    def judge(self, point: Point) -> None:
        if point.key not in self.honest:
            return
        gap = self.trace._rank_gaps.get(point.key, 0.0)
        e = Evidence(point, self.honest.pop(point.key), self.scores, self.trace.attention_mask, gap)
        measurable = len(e.errors) and not e.is_choice
        layer = re.search(r"\.(\d+)(\.|$)", point.place)
        row = {
            "place": point.place,
            "what": point.what,
            "layer": layer and int(layer[1]),
            "error": e.error,
            "floor": e.floor,
        }
        row |= {"gain": e.gain if measurable else math.nan, "gain_limit": e.gain_limit if measurable else math.nan}
        self.rows.append(row := row | {"tied_tokens": e.excused, "status": e.status})
        if e.status == "fault":
            e.exact = e.exact.clone()  # the reference's own tensor is about to be overwritten
            self.pending.append((e, row))
        if point.forced:
            self._settle(e)

    def _settle(self, stream: Evidence) -> None:
        """An engine's branch that differs grossly, and leaves the stream right, is only cut at another boundary."""
        for e, row in self.pending:
            gross = not e.point.forced and stream.status != "fault" and e.error > 0.1
            if gross and (stream.errors * stream.size).median() < 0.1 * (e.errors * e.size).median():
                row |= {"status": "other boundary", "error": stream.error, "floor": stream.floor}
            else:
                self.first = self.first or e
        self.pending.clear()


def _value_in(reference: Any, trace: Trace, key: str, dtype: torch.dtype) -> Tensor:
    found = []

    def stop_there(point: Point) -> None:
        if point.key == key:
            found.append(point.ours)
            raise Stop

    replay(reference, trace, dtype, stop_there)
    return found[0]


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 1 else f"{share:.0%}"


def _sensitivity(table: pd.DataFrame) -> str:
    table = table.dropna(subset="gain_limit")
    worst = table.loc[table["floor"].idxmax()]
    return (
        f"In a typical module it would have seen a gain of {percent(table['gain_limit'].median())}, or any other error "
        f"of {percent(TOO_LARGE * table['floor'].median())}; "
        f"at {worst['place']}, the noisiest, {percent(TOO_LARGE * worst['floor'])}."
    )


def diagnose(reference: Any, trace: Trace) -> Report:
    """Judge a trace against the trusted transformers model, which is left as it was found."""
    _require_same_model(reference, trace)
    judge = _Judge(trace)
    replay(reference, trace, trace.dtype, judge.keep)
    replay(reference, trace, torch.float32 if trace.dtype.itemsize < 4 else torch.float64, judge.judge, exact=True)
    table = pd.DataFrame(judge.rows)
    (batch, tokens), unpaired = trace.input_ids.shape, paired_sites(reference, trace)[1]
    decoded = f", {tokens - trace._prefill} of them decoded," if tokens > trace._prefill else ""
    notes = [f"Compared {len(table)} values on {batch} x {tokens} tokens{decoded} in {dtype_name(trace.dtype)}."]
    if unpaired:
        notes.append(
            f"Judged only through what follows them, since the engine's modules differ: {', '.join(unpaired)}."
        )
    if tied := table["tied_tokens"].max():
        notes.append(f"Tokens set aside at a router, since rounding could have changed their experts: up to {tied}.")

    if e := judge.first:
        fits = causes(
            e,
            trace._prefill,
            _weight_gaps(reference, trace),
            lambda dtype: _value_in(reference, trace, e.point.key, dtype),
        )
        verdict, cause = next(fits, (Verdict.LOGIC, None))
        places = table.loc[table["status"] == "fault", "place"].nunique()
        size = f"off by {percent(e.error)}" if math.isfinite(e.error) else "not finite"
        subject = "The logits are" if e.point.what == "logits" else f"The {e.point.what} is"
        found = f"{subject} {size}, where rounding gives {percent(e.floor)}. Faulty places in all: {places}."
        return Report(verdict, e.point.place, cause, [found, *notes], table, dict(trace.provenance))

    doubts = [
        f"At {row.place} the error is {percent(row.error)} and the noise floor {percent(row.floor)}: "
        "too close to call. Record more tokens, or in float32."
        for row in table[table["status"] == "doubtful"].head(1).itertuples()
    ]
    if table["gain_limit"].count() < 3:
        doubts.append("Too few of the trace's modules could be paired with the reference's.")
    notes = doubts + notes if doubts else [*notes, _sensitivity(table)]
    return Report(Verdict.INCONCLUSIVE if doubts else Verdict.NOISE, None, None, notes, table, dict(trace.provenance))
