"""Every threshold of the diagnosis, with the measurement or the arithmetic that sets it.

An *eps* is the step of a dtype at 1. The *floor* is the error of the baseline, a sound run in the candidate's dtype.
"Harmless runs reach" gives the largest value in `benchmarks/false_alarms.py`, which prints them all.
"""

# Whether there is a fault. Only these can make a run clean.

# Is the error too large? These are in floors.
DOUBTFUL, TOO_LARGE = 4, 6  # for a whole run. Harmless runs reach 1.7
OUTLIER = 20  # for one token. Harmless runs reach 2.3
STRETCH_TOO_LARGE, FEW_TOKENS = 9, 4  # for that many tokens in a row, or more. Harmless runs reach 1.9
WRONG_ENTRY = 12  # for one entry, in floors of its own channel. Harmless runs reach 8.2
TIED = 4  # a choice is tied if its margin is under this many times the scores' own error. Harmless runs reach 1.5

ONE_CAST = 0.21  # eps: the rms relative error of rounding once to nearest, and so the lowest floor
LEAST_EPS = 40 * 2.0**-23  # two float32 runs can agree exactly, and a third differ by this
NARROW = 32  # channels: so few can all be near zero by chance, which makes a relative error meaningless
MASKED_LOGIT = -1e4  # anything lower has no weight in a softmax

# Does the error lean one way? Together these three set a limit for the gain, of which harmless runs reach 0.37.
ROUNDED_CONSTANT = 0.55  # eps: a constant that is rounded to the dtype is a harmless gain of up to half of one
BASELINE_GAIN = 1.5  # a sound kernel may lean this many times as far as the baseline does
GAIN_SIGMAS = 5
# Harmless runs reach 0.27 of the limit that these two set for one token's gain.
TOKEN_GAIN = 1.5  # eps: a token's own scale, as in a norm or a softmax, may be rounded three times
TOKEN_GAIN_SIGMAS = 8
LEAN = 0.2  # eps: for an error that most entries share. One truncating cast gives 0.35, and a cast to nearest 0
OFFSET_FLOORS = 2  # for an error that all tokens have in common. Harmless runs reach 0.17 of the limit

# Which tokens may have changed experts, so that other choices are replayed for them? Replaying excuses nothing.
FLIP_EPS, FLIP_OVER_USUAL = 4, 3  # their error is over so many eps, and so many times that of the untied tokens
NARROW_AT_THE_CUT = 2.0**-4  # their margin is under this share of the last chosen score, or 8 steps of bfloat16,
NARROW_OF_THE_BEST = 2.0**-6  # or under this share of the best score, or 2 steps

# Which class a fault is in. These were set on the draws of `benchmarks/verdicts.py --tuning`, and are measured
# together, by that benchmark's misses on other families. None of them can make a faulty run clean.

# Does a rounding reproduce the error? A *control* is the same rounding onto shifted levels.
CONTROL_SIGMAS = 8  # it comes this many standard deviations nearer to the candidate than the controls do
MANY_VALUES = 256  # fewer rounded values can match by chance, so they must match almost exactly:
EXACTLY_REPRODUCED = 1 / 8  # they leave this share of the error, which a rounding with three more bits would leave,
LEFT_FLOORS = 1.5  # and this many floors. Two sound runs differ by 1.41
DECLARED_FLOORS = 2.5  # with the rounding in the baseline, the candidate is within this many floors
WORTH_ADDING = 0.005  # a further rounding must remove this share of the remaining error
ROUNDED_SCALAR_ERROR = 2.0**-6  # the most that one 16-bit constant can cause: two steps of bfloat16
LARGEST_ROUNDING_ERROR = 0.3  # the most that any rounding can cause: int4 gives about 0.1, and two bits 0.25

# Is the error that of a random rounding?
LAST_CAST_STEPS = 1.5  # of the grid that the output lies on. A random rounding moves a value by under one
EVEN = 3  # nearly all tokens and channels have an error within this factor of the median one
DEPENDENCE, DEPENDENCE_SIGMAS = 0.2, 5  # similar inputs get similar errors if the correlation is over both

# Shares, and rank correlations, that the names of causes use.
MOST, NEARLY_ALL = 0.5, 0.8
FEW_ENTRIES = 0.1  # of a row

# Does an engine's block only end at another boundary than the reference's?
GROSS_ERROR = 0.1
REACHES_THE_STREAM = 0.1  # of the block's error

# Is the trace from this model at all?
OTHER_WEIGHTS = 0.05  # relative distance between samples of a weight
ROUNDED_WEIGHTS = 1e-4
SAMPLER_MARGIN = 16  # eps of the best logit: computing the logits in another batch moves them by a few

# When does a hypothesis explain an error? What it leaves must be within
FIT_FLOORS = 3  # this many floors,
FIT_SHARE = 0.03  # or this share of the error,
FIT_MAX_SHARE = 0.8  # and never more than this share.
TOKENS_FOR_A_TREND = 8
MAX_SHARDS = 16
WEIGHTS_DIFFER = 1e-5
FLOAT16_UNDERFLOW = 2.0**-24
LOW_RANK = 0.05  # the least singular value of a sampled error over the largest; random errors give about 0.4
EVEN_ERRORS_PEAK = 1.95  # over their rms, in 32 values: 1.7 if they are uniform, and 2.3 if normal
EVEN_RELATIVE_PEAK = 2.6  # of relative errors: 2.1 from a float, and about 4 if they ignore the weight's size
SCALE_FIT_SHARE = 0.05  # of the error: the search for a softmax scale is only so fine

# Are quantised weights a sound rounding of the originals? benchmarks/quantisation.py measures these. The *expected*
# error is that of rounding the original to nearest on the same grid, and a *step* is the distance between two levels.
UNRELATED_WEIGHTS = 0.7  # relative distance: two random matrices are 1.41 apart
NEAREST_STEPS = 0.65  # a model was rounded to nearest if its typical matrix has no value further off than this,
STRAY_STEPS = 1.0  # and then no value of any may be further off than this
CALIBRATED_ERROR = 3.0  # times the expected: GPTQ moves weights on purpose
CALIBRATED_ROW_ERROR = 5.0  # the same, for the worst row
SYSTEMATIC_ERROR = 0.6  # times the expected: the part that a gain and an offset in each block explain, beyond chance
NEAREST_SYSTEMATIC_ERROR = 0.3  # the same, in a model that was rounded to nearest
BLOCK_AT_FAULT = 1.5  # times its expected error: causes are fitted to such blocks alone
EXCESS_LEFT = 0.3  # a cause leaves at most this share of the squared error beyond the expected
SAME_SCALES = 0.3  # what other scales leave of the blocks' gains, as a share of their logarithms
SAME_RANGE = 0.02  # relative: two matrices with the same largest magnitude have the same scale
MOVED_COLUMN = 0.6  # correlation with the original's column that it holds instead
MISREADING_LEFT = 0.25  # of an output's error. The guess leaves out the rounding of inputs, which is up to 4% of it
SMOOTHING_HELPS = 0.8  # channels count as rescaled if undoing that leaves no more than this share of the error

# So near the middle of two levels, float32 arithmetic may round an input either way.
RECORDED_INPUT_TIE = 2.0**-21  # of the value
COMPUTED_INPUT_TIE = 2.0**-19  # of the value and its token's rms together

# Does a port's module hold a matrix of the reference's? Neither of these can make a faulty run clean.
PROBED_ROWS = 12  # spread over the matrix, so that each third of a fused QKV has several even with few KV heads
FOUND_ROWS = 2  # of those: one alone could be a row of zeros, such as the padding token's

# Which base does a wrong RoPE have? Its logarithm is searched for from about 7 to 500 million.
# The slow channels make the right base's basin wider than a step of this grid.
LOG_BASES = (2.0, 20.0, 25)  # from, to, and grid points
SAME_BASE = 0.01  # relative: the sentence gives three digits, so a nearer base could not be told from the right one
