"""tiny-mixtral drifts under AITER's rms_norm on an MI300, because that kernel truncates its output.

Read in this order: `model` builds the stand-in; `kernels` has the real, interpreted and emulated norms; `wiring` puts
them into a model; `experiment` measures the drift; and `figure` draws it. `upstream_test` re-enacts the test that
failed. `machine_code` compiles AITER's and vLLM's kernels for an MI300, and runs them on the CPU.
"""

from typing import TYPE_CHECKING

from aria_tiny_lab.core.lazy import lazy_names

if TYPE_CHECKING:
    from aria_tiny_lab.core.casts import Rounding as Rounding, to_bfloat16 as to_bfloat16, ulp as ulp
    from aria_tiny_lab.incidents.rms_norm.cast import follow_value as follow_value, mended_kernel as mended_kernel
    from aria_tiny_lab.incidents.rms_norm.experiment import (
        aiter_or_emulation as aiter_or_emulation,
        cells_matched as cells_matched,
        chain_drift as chain_drift,
        count_differences as count_differences,
        drift as drift,
        first_draw as first_draw,
        published_input as published_input,
        published_table as published_table,
        random_input as random_input,
    )
    from aria_tiny_lab.incidents.rms_norm.figure import HEADERS as HEADERS, drift_figure as drift_figure
    from aria_tiny_lab.incidents.rms_norm.in_vllm import norm_calls as norm_calls, set_norms as set_norms
    from aria_tiny_lab.incidents.rms_norm.kernels import (
        RIVALS as RIVALS,
        default_kernel as default_kernel,
        emulate as emulate,
        find_kernel as find_kernel,
        get_kernel as get_kernel,
        interpreted_aiter as interpreted_aiter,
        interpreted_or_emulated as interpreted_or_emulated,
    )
    from aria_tiny_lab.incidents.rms_norm.model import random_mixtral as random_mixtral
    from aria_tiny_lab.incidents.rms_norm.norm_arithmetic import (
        NATIVE as NATIVE,
        TRANSFORMERS as TRANSFORMERS,
        Accumulation as Accumulation,
        Arithmetic as Arithmetic,
        add_up as add_up,
    )
    from aria_tiny_lab.incidents.rms_norm.upstream_test import (
        NEW_TOKENS as NEW_TOKENS,
        PROMPT_TOKENS as PROMPT_TOKENS,
        PROMPTS as PROMPTS,
        Candidate as Candidate,
        decode_greedily as decode_greedily,
        enact as enact,
        failing_prompts as failing_prompts,
        first_difference as first_difference,
        greedy_replies as greedy_replies,
        passes_top5 as passes_top5,
        rate as rate,
        token_table as token_table,
        trained_control as trained_control,
    )
    from aria_tiny_lab.incidents.rms_norm.wiring import stream_norms as stream_norms
else:
    __getattr__, __all__ = lazy_names(__name__, __file__)
