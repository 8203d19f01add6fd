"""The limits that turn two runs' outputs into a verdict, each with the measurement that set it.

A *step* is the distance between neighbouring 16-bit values at the size of the best logits: 0.125 nats for SmolLM2 in
bfloat16. The *floor* is one step, or the run's own typical scatter if that is up to twice as large.
"Trained" means SmolLM2-135M, GPT-2 and Granite 3.1 1B-A400M in 16 bits, on 536 positions each. "Tiny" means the small
random models of `benchmarks/subjects.py`. `benchmarks/outputs.py` measures both again.
"""

import math

# The typical position's error, in steps: inconclusive above the first, and a fault above the second.
# Trained models reach 0.8. Tiny MoEs reach 2.6, when an early router flip disturbs the rest of their one sequence.
NOISE, FAULT = 2, 4
# One entry's error, in floors: inconclusive above the first, and a fault above the second.
# The best 20 tokens of dense trained models reach 4.2. Over a whole vocabulary, the worst token reaches 11.7.
SUSPECT, LARGE = 8, 16
# In nats. A likely token of a trained model moves by up to 1.2 (GPT-2), and a flip in a tiny MoE by 1.6 (rms).
GROSS = 2
# What stands in for a step in float32, in nats. Two attention kernels differ by up to 0.00005 in trained models.
FLOAT32_STEP = 5e-4
# A first choice is confident if it has this probability, and leads by this many nats. Rounding overturns leads of up to
# 1.1 nats in GPT-2. Flips overturn larger ones in tiny MoEs, whose logits are so flat that no token has 10%.
CONFIDENT_PROBABILITY, CONFIDENT_LEAD = 0.1, math.log(3)
# Fewer positions than this have no typical error: a tiny MoE's flip and its wake can fill half of them.
ENOUGH_POSITIONS = 8
# Fewer entries than this have no shape.
# In the 8-expert stand-in's flips, one of 5 is 17 scatters out, and one of 20 only 5.
ENOUGH_ENTRIES = 10
# Shares of the positions that router flips may spoil: inconclusive above the first, and a fault above the second.
# The 8-expert stand-in has up to 4%, and the worst single sequence of a tiny MoE has 25%.
SOME_FLIPS, MANY_FLIPS = 0.12, 0.25
# The rate of flips that is assumed, however few the rest of a run shows. Tiny MoEs have 2 to 5%.
LEAST_FLIP_RATE = 0.03
# Chances. Flips that lie together less probably than the first are inconclusive, and than the second a fault, which
# none of 940 tiny models gets. A worse token is a fault under the first, which none of 1,800 sampled pairs gets.
UNLIKELY, IMPOSSIBLE = 1e-3, 1e-7
# The share of an error's energy that makes it a change of scale. A random error over 10 entries has 11% on average.
ALONG_THE_LOGITS = 0.97
# Quantised weights cannot excuse a typical error above this many nats, if under this share of first choices agree.
# llama.cpp's Q4_0 of SmolLM2 gives 0.76 nats.
UNRELATED, FEW_AGREE = 3, 0.2


def entry_limit(floor: float) -> float:
    """The largest error of one entry that rounding explains. On a coarse grid, that is fewer floors."""
    return min(SUSPECT * floor, max(GROSS, FAULT * floor))
