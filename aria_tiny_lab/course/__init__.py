"""What a chapter needs besides the public API and its incident: page elements, exercises, parts of the tool."""

from typing import TYPE_CHECKING

from aria_tiny_lab.core.lazy import lazy_names

if TYPE_CHECKING:
    from aria_tiny_lab.core.devices import device_for as device_for, device_name as device_name
    from aria_tiny_lab.core.dtypes import dtype_name as dtype_name
    from aria_tiny_lab.core.errors import one_line as one_line
    from aria_tiny_lab.core.models.checkpoint import Checkpoint as Checkpoint, resolve as resolve
    from aria_tiny_lab.core.models.hub import DONOR as DONOR
    from aria_tiny_lab.core.models.products import Float32Products as Float32Products
    from aria_tiny_lab.core.models.prompts import own_or_random as own_or_random, random_tokens as random_tokens
    from aria_tiny_lab.core.models.texts import PASSAGES as PASSAGES, PROMPTS as PROMPTS
    from aria_tiny_lab.core.progress import progress as progress
    from aria_tiny_lab.core.style import (
        BLUE as BLUE,
        GREEN as GREEN,
        GREY as GREY,
        ORANGE as ORANGE,
        PURPLE as PURPLE,
        RED as RED,
        new_figure as new_figure,
    )
    from aria_tiny_lab.core.workload import LATER as LATER, Workload as Workload
    from aria_tiny_lab.course.bench import Bench as Bench, history_rows as history_rows, verdict_rows as verdict_rows
    from aria_tiny_lab.course.dated import Dated as Dated, silent_fixes as silent_fixes
    from aria_tiny_lab.course.exercises import check as check
    from aria_tiny_lab.course.faults.benchmark import run_cases as run_cases, scores as scores
    from aria_tiny_lab.course.faults.local import rope_pairs as rope_pairs, skip_renormalisation as skip_renormalisation
    from aria_tiny_lab.course.faults.quantised import (
        FP8 as FP8,
        INT4 as INT4,
        INT8 as INT8,
        matrices as matrices,
        quantise as quantise,
        shifted_scales as shifted_scales,
    )
    from aria_tiny_lab.course.faults.schemes import SCHEMES as SCHEMES
    from aria_tiny_lab.course.faults.subjects import HELD_OUT as HELD_OUT, SUBJECTS as SUBJECTS, subject as subject
    from aria_tiny_lab.course.figures import (
        errors_figure as errors_figure,
        history_figure as history_figure,
        step_figure as step_figure,
    )
    from aria_tiny_lab.course.further import (
        chosen_sizes as chosen_sizes,
        further_aria as further_aria,
        further_mixtral as further_mixtral,
    )
    from aria_tiny_lab.course.kept_engine import (
        chapter_engine as chapter_engine,
        import_vllm_meanwhile as import_vllm_meanwhile,
    )
    from aria_tiny_lab.course.llama_cpp import (
        ask_three_ways as ask_three_ways,
        find_server as find_server,
        llama_server as llama_server,
        smollm2_gguf as smollm2_gguf,
    )
    from aria_tiny_lab.course.look_up import run_directory as run_directory
    from aria_tiny_lab.course.mystery import (
        Mystery as Mystery,
        cases_in_vllm as cases_in_vllm,
        quantised_cases as quantised_cases,
    )
    from aria_tiny_lab.course.page import (
        choices as choices,
        claim as claim,
        explain_errors as explain_errors,
        in_vllm as in_vllm,
        note as note,
        optional as optional,
        say as say,
        show as show,
        show_html as show_html,
        slider as slider,
        source as source,
        table as table,
    )
    from aria_tiny_lab.course.scheduler import schedule as schedule
    from aria_tiny_lab.course.stepping import as_float as as_float, stepper as stepper
    from aria_tiny_lab.course.survey_pages import (
        blame_table as blame_table,
        command_for as command_for,
        count_table as count_table,
        finding_heading as finding_heading,
        origin_of as origin_of,
        reason_table as reason_table,
        workload_table as workload_table,
    )
    from aria_tiny_lab.course.survey_sample import matrix as matrix, survey as survey
    from aria_tiny_lab.tool.check.bisect import Trial as Trial, search as search
    from aria_tiny_lab.tool.compare import compare as compare
    from aria_tiny_lab.tool.logprobs.judge import compare_logprobs as compare_logprobs
    from aria_tiny_lab.tool.logprobs.sampled import compare_sampled_logprobs as compare_sampled_logprobs
    from aria_tiny_lab.tool.logprobs.thresholds import FAULT as FAULT, NOISE as NOISE
    from aria_tiny_lab.tool.survey.findings import (
        CONTROL as CONTROL,
        FINDINGS as FINDINGS,
        single_causes as single_causes,
    )
    from aria_tiny_lab.tool.survey.results import recorded_run as recorded_run
    from aria_tiny_lab.vllm_engine.engine import TESTED as TESTED, VllmEngine as VllmEngine
else:
    __getattr__, __all__ = lazy_names(__name__, __file__)
