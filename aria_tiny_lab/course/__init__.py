"""What a chapter needs besides the public API and its incident: page elements, exercises, parts of the tool."""

from aria_tiny_lab._lazy import lazy_names

__getattr__, __all__ = lazy_names(
    __name__,
    {
        "course.claims": "claim explain_errors",
        "course.survey_run": "blame_table count_table origin_of reason_table workload_table",
        "course.survey_table": "command_for directory finding_heading run_directory",
        "course.exercises": "check",
        "course.faults.benchmark": "run_cases scores",
        "course.faults.local": "rope_pairs skip_renormalisation",
        "course.faults.subjects": "HELD_OUT SUBJECTS",
        "course.further": "chosen_sizes further_aria further_mixtral",
        "course.llama_cpp": "llama_server smollm2_gguf",
        "course.mystery": "Mystery",
        "course.page": "choices in_vllm note optional say show show_html slider source table",
        "devices": "device_for device_name",
        "dtypes": "dtype_name",
        "errors": "one_line",
        "models.checkpoint": "Checkpoint resolve",
        "models.prompts": "own_or_random random_tokens",
        "models.texts": "PASSAGES PROMPTS",
        "progress": "progress",
        "runs.compare": "compare",
        "servers.evidence": "FAULT NOISE",
        "servers.logprobs": "compare_logprobs",
        "style": "BLUE GREEN ORANGE PURPLE RED new_figure",
        "vllm_engine.engine": "TESTED VllmEngine",
    },
)
