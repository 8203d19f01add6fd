"""Does a rounding get called a rounding, and a bug a bug? 500 draws from families that no threshold was set on."""

import argparse
import sys
from collections import Counter
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from draws import TUNING, Outcome, run_draw
from draws_held_out import HELD_OUT


def _miss(outcome: Outcome) -> str | None:
    verdict = outcome.report.verdict
    if verdict == "inconclusive":
        return "inconclusive (target: 5% of all)"
    if outcome.is_rounding and verdict == "logic bug":
        return "a rounding called a logic bug (target: 2% of the roundings)"
    if not outcome.is_rounding and verdict == "precision defect":
        return "a logic fault called a precision defect (target: none)"
    if outcome.changes_a_confident_choice and verdict == "rounding noise":
        way = "through a tie at a router" if outcome.changes_experts else "directly"
        return f"clean, though a confident first choice changed {way} (target: none)"
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=500)
    parser.add_argument("--tuning", action="store_true", help="draw from the families that the thresholds were set on")
    options = parser.parse_args()
    torch.set_num_threads(1)
    verdicts: Counter[tuple[str, str]] = Counter()
    misses: Counter[str] = Counter()
    for seed in range(options.first_seed, options.first_seed + options.draws):
        outcome = run_draw(seed, TUNING if options.tuning else HELD_OUT)
        verdicts["rounding" if outcome.is_rounding else "logic fault", str(outcome.report.verdict)] += 1
        if miss := _miss(outcome):
            misses[miss] += 1
            print(f"{outcome.about}: {outcome.report.verdict}; {outcome.report.cause}", flush=True)
    for (planted, verdict), count in sorted(verdicts.items()):
        print(f"{planted}, {verdict}: {count}")
    for miss, count in misses.items():
        print(f"{miss}: {count}")
