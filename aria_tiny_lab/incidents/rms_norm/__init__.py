"""tiny-mixtral drifts under AITER's rms_norm on an MI300, because that kernel truncates its output.

Read in this order: `model` builds the stand-in; `kernels` has the real, interpreted and emulated norms; `wiring` puts
them into a model; `experiment` measures the drift; and `figure` draws it. `upstream_test` re-enacts the test that
failed. `machine_code` compiles AITER's and vLLM's kernels for an MI300, and runs them on the CPU.
"""

from aria_tiny_lab._lazy import lazy_names

__getattr__, __all__ = lazy_names(
    __name__,
    {
        "incidents.rms_norm.cast": "follow_value mended_kernel",
        "incidents.rms_norm.experiment": "aiter_or_emulation cells_matched chain_drift count_differences drift "
        "first_draw published_input published_table random_input",
        "incidents.rms_norm.figure": "HEADERS drift_figure",
        "incidents.rms_norm.in_vllm": "norm_calls set_norms",
        "incidents.rms_norm.kernels": "RIVALS default_kernel emulate find_kernel get_kernel interpreted_aiter "
        "interpreted_or_emulated",
        "incidents.rms_norm.model": "random_mixtral",
        "incidents.rms_norm.top5": "first_difference greedy_replies passes_top5",
        "incidents.rms_norm.upstream_test": "NEW_TOKENS PROMPTS PROMPT_TOKENS Candidate decode_greedily enact "
        "failing_prompts rate token_table trained_control",
        "incidents.rms_norm.wiring": "stream_norms",
        "kernels.casts": "Rounding to_bfloat16 ulp",
        "kernels.norm_arithmetic": "NATIVE TRANSFORMERS Accumulation Arithmetic add_up",
    },
)
