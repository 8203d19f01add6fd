"""Does `check` pass a sound tiny checkpoint of each scheme, and find scales that are sharded wrongly?"""

import json
import tempfile
from collections import Counter
from pathlib import Path

from aria_tiny_lab import LabError, Report, Verdict
from aria_tiny_lab.course.bench import stand_in_config
from aria_tiny_lab.course.faults.in_vllm import first_ranks_scales, patched
from aria_tiny_lab.course.faults.schemes import SCHEMES
from aria_tiny_lab.tool.check.check import check_in
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.quantisation.declared import usual_scheme
from aria_tiny_lab.tool.quantisation.grid import PER_TENSOR
from aria_tiny_lab.vllm_engine.engine import VllmEngine

SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_key_value_heads": 4}
NO_EXPERTS = ("fp8 weights", "int8 static", "int8 asymmetric", "int8 weights", "int4 asymmetric", "gptq act-order")
CASES = [("llama", scheme) for scheme in SCHEMES] + [("mixtral", each) for each in SCHEMES if each not in NO_EXPERTS]


def check(engine: VllmEngine, model: str, scheme: str, tp: int) -> Report | None:
    config = stand_in_config(model) | SIZES | {"quantization_config": SCHEMES[scheme]}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        try:
            report = check_in(engine, Settings(folder, tp, tiny=True, workloads=["single"]), find_trigger=False)
        except LabError as error:
            print(f"{model}, {scheme}, TP={tp}: {error}", flush=True)
            return None
    print(f"{model}, {scheme}, TP={tp}: {report.verdict}, {report.site}, {report.cause_kind}", flush=True)
    return report


def count_sound(counts: Counter[str]) -> None:
    with VllmEngine() as engine:
        for model, scheme in CASES:
            for tp in (1, 2):
                report = check(engine, model, scheme, tp)
                counts.update(["sound"] + ["passed"] * bool(report and report.verdict == Verdict.NOISE))


def count_faults(counts: Counter[str], folder: Path) -> None:
    with VllmEngine(python=patched("0.24.0", first_ranks_scales(), folder)) as engine:
        for model, scheme in CASES:
            grid = usual_scheme(SCHEMES[scheme]).weights
            if grid and grid.block != PER_TENSOR:  # one scale is not sharded
                report = check(engine, model, scheme, 2)
                is_placed = bool(report and report.verdict == Verdict.LOGIC and report.location == "model.layers.0.mlp")
                is_named = bool(report and is_placed and report.cause_kind == "repeated scales")
                counts.update(["faults"] + ["placed"] * is_placed + ["named"] * is_named)


if __name__ == "__main__":
    counts: Counter[str] = Counter()
    count_sound(counts)
    with tempfile.TemporaryDirectory() as scratch:
        count_faults(counts, Path(scratch))
    print(f"sound: {counts['passed']} of {counts['sound']} are rounding noise")
    print(f"faults: {counts['placed']} of {counts['faults']} placed, {counts['named']} with the right cause")
