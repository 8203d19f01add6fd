"""A check's report as Markdown for a bug tracker, with a script that needs only vLLM and transformers."""

import json
import pprint
import re
import shlex
from pathlib import Path

from aria_tiny_lab.core.dtypes import dtype_name
from aria_tiny_lab.core.errors import printable
from aria_tiny_lab.core.files import DATA
from aria_tiny_lab.core.models.checkpoint import Checkpoint, quantization_config_of
from aria_tiny_lab.core.processes.engine import SECRETS, RunConfig
from aria_tiny_lab.core.workload import Workload
from aria_tiny_lab.tool.check.adapter_faults import NOT_APPLIED
from aria_tiny_lab.tool.check.inputs import Inputs
from aria_tiny_lab.tool.check.run import plan_of
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.check.tokenizer import TEXTS, TOKENIZER
from aria_tiny_lab.tool.check.workloads import RECIPES
from aria_tiny_lab.tool.report import Report
from aria_tiny_lab.vllm_engine.engine import llm_arguments
from aria_tiny_lab.vllm_engine.recording import config_for
from aria_tiny_lab.vllm_engine.serving import flag

_FOR_THIS_MACHINE = re.compile(r"worker_cls|.*timeout_seconds|kv_cache_memory_bytes|gpu_memory_utilization|load_format")
_NOT_PLAIN = re.compile(r"[^\w ./+-]")  # in a name, which could otherwise end its code span and add markup
_PART = re.compile(r"^ *# if (\w+)\n(.*?)^ *# end\n", re.MULTILINE | re.DOTALL)


def _fenced(text: str, language: str) -> str:
    """The fence is longer than any run of backticks inside, so the text cannot close it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return "\n".join([fence + language, *map(printable, text.splitlines()), fence])


def _saved_config(config: RunConfig) -> dict[str, object]:
    fields = dict(json.loads((config.checkpoint.folder / "config.json").read_bytes()))
    fields.pop("_name_or_path", None)
    return fields


def _processor_files(folder: Path) -> dict[str, str]:
    """The stand-in's tokenizer and processor, which only the lab can make."""
    files = sorted({*folder.glob("*token*.json"), *folder.glob("*processor*.json")})
    return {file.name: json.dumps(json.loads(file.read_bytes())) for file in files}


def _engine_arguments(config: RunConfig, workload: Workload) -> dict[str, object]:
    arguments = {"skip_tokenizer_init": True} | llm_arguments(config)
    if workload.step_tokens:
        arguments |= {"max_num_batched_tokens": workload.step_tokens, "max_num_seqs": len(workload.prompts)}
    return {
        name: value
        for name, value in arguments.items()
        if not _FOR_THIS_MACHINE.fullmatch(name) and name not in SECRETS
    }


def _requests(workload: Workload) -> list[dict[str, object]]:
    """Each has only the fields that this workload uses."""
    requests = []
    for number, ids in enumerate(workload.prompts):
        request: dict[str, object] = {"ids": ids}
        if workload.arrivals:
            request["step"] = workload.arrivals.get(number, 0)
        if workload.adapters:
            request["adapter"] = Path(workload.adapters[number]).name if number in workload.adapters else None
        if workload.allowed_tokens:
            request |= {"allowed": workload.allowed_for(number), "draftless": number in workload.draftless}
        requests.append(request)
    return requests


def script(inputs: Inputs, config: RunConfig, workload: Workload) -> str:
    """The template's parts, between "# if NAME" and "# end", are left out unless this case needs them."""
    checkpoint, shrunken = config.checkpoint, config.checkpoint.shrunken
    constants: dict[str, object] = {
        "DTYPE": dtype_name(config.dtype),
        "ENGINE": _engine_arguments(config, workload),
        "NEW_TOKENS": 1 if workload.pictures else workload.decode_steps + 1,
        "REQUESTS": _requests(workload),
        "MODEL": None if shrunken else _model_name(checkpoint),
        "GAINS": shrunken and shrunken.gains,
        "PREEMPT_AT": workload.preempt_at,
        "TEXT": workload.pictures and inputs.image.text,
        "PROCESSOR_FILES": shrunken and workload.pictures and _processor_files(checkpoint.folder),
    }
    parts = {
        "tiny": shrunken,
        "real": not shrunken,
        "gains": constants["GAINS"],
        "processor": constants["PROCESSOR_FILES"],
        "lora": workload.adapters,
        "image": workload.pictures,
        "arrivals": workload.arrivals,
        "together": not workload.arrivals,
        "preempt": workload.preempt_at,
        "drafts": workload.allowed_tokens,
    }
    body = _PART.sub(lambda part: part[2] if parts[part[1]] else "", (DATA / "reproduce.py.txt").read_text("utf-8"))
    is_multimodal = checkpoint.config is not checkpoint.text_config
    lines = [f"Model = transformers.{'AutoModelForImageTextToText' if is_multimodal else 'AutoModelForCausalLM'}"]
    lines += [
        f"{name} = {pprint.pformat(value, width=110, compact=True)}" for name, value in constants.items() if value
    ]
    return body.replace("# settings", "\n".join(lines))


def _model_name(checkpoint: Checkpoint) -> str:
    return checkpoint.label.removesuffix(" (stand-in)")


def _command(settings: Settings, version: str, config: RunConfig, workload: Workload | None) -> str:
    """For the least run that showed the fault, or with no `workload` for the whole check. It has no path and no key."""
    words = ["aria-lab", "check", _model_name(config.checkpoint), "--dtype", dtype_name(config.dtype)]
    words += [option for option, is_on in {"--tiny": settings.tiny, "--ep": config.ep}.items() if is_on]
    valued = {
        "--tp": config.tp > 1 and config.tp,
        "--pp": config.pp > 1 and config.pp,
        "--vllm": settings.vllm and version,
        "--python": settings.python and "PYTHON",
        "--kernels": settings.kernels == config.kernels == "triton" and "triton",
        "--lora": settings.lora and (workload is None or workload.adapters) and Path(settings.lora).name,
        "--original": settings.original and Checkpoint(str(settings.original), Path(settings.original)).label,
    }
    words += [word for option, value in valued.items() if value for word in (option, str(value))]
    for name in settings.engine_args:
        if name in config.engine_args and name not in SECRETS:
            words += ["--engine-arg", f"{name}={json.dumps(settings.engine_args[name], default=repr)}"]
    names = [
        name for name in ([workload.name] if workload else settings.workloads) if not RECIPES[name].needs_a_request
    ]
    words += ["--workload", *names] if names else []
    words += ["--request", "request.json"] if settings.requests else []
    flags = [word for each in settings.server_args.items() for word in flag(*each)]
    return shlex.join([*words, "--", *flags] if flags else words)


def _tokenizer_script(checkpoint: Checkpoint) -> str:
    return (
        "import transformers\n\n"
        f"tokenizer = transformers.AutoTokenizer.from_pretrained({_model_name(checkpoint)!r})\n"
        f"for text in {TEXTS!r}:\n"
        "    print(repr(text), repr(tokenizer.decode(tokenizer.encode(text, add_special_tokens=False))))\n"
    )


def _how_to_see_it(report: Report, inputs: Inputs, config: RunConfig, workload: Workload) -> list[str]:
    checkpoint = config.checkpoint
    if report.cause_kind == TOKENIZER:
        return ["## To see it with only transformers", _fenced(_tokenizer_script(checkpoint), "python")]
    if workload.reloads or report.cause_kind == NOT_APPLIED:
        return ["This fault depends on the adapter's files and on how they are loaded, so use the command above."]
    if checkpoint.shrunken and quantization_config_of(checkpoint.config):
        return ["Only the lab can write this model's quantised random weights, so use the command above to see it."]
    return [
        "## To see it with only vLLM and transformers",
        "Save the config as `config.json` beside this script. "
        * bool(checkpoint.shrunken)
        + "The script prints the largest gap between the two libraries' logprobs, "
        "and counts the tokens that transformers would not have chosen. "
        "A sound run in float32 gives about 1e-5, and none. It was generated, and this check did not run it.",
        _fenced(script(inputs, config, workload), "python"),
    ]


def bug_report(report: Report, settings: Settings, inputs: Inputs, config: RunConfig, workload_name: str) -> str:
    """`config` and the workload are the least run that showed the fault."""
    config = config_for([plan_of(workload_name, inputs)], config)
    workload = RECIPES[workload_name].build(inputs)
    about = report.provenance
    versions = [f"{name} {version}" for name, version in about["versions"].items() if version]
    module, _, class_name = about["vllm_class"].rpartition(".")
    facts = [
        f"Model: {about['model']}, in {about['dtype']}",
        f"vLLM's source: {class_name}, in {module.replace('.', '/')}.py",
        f"Device: {about['device']}",
        ", ".join(versions),
    ]
    name = _NOT_PLAIN.sub("_", _model_name(config.checkpoint))
    shown_by = workload if any(row.verdict.is_fault for row in report.workloads) else None
    parts = [f"# `{name}` in vLLM {about['versions']['vllm']}: {report.verdict}", _fenced(repr(report), "text")]
    parts += ["## The command", _fenced(_command(settings, about["versions"]["vllm"], config, shown_by), "sh")]
    parts += ["## Versions", _fenced("\n".join(facts), "text")]
    kind = "shrunken config" if config.checkpoint.shrunken else "config"
    parts += [f"## The {kind}", _fenced(json.dumps(_saved_config(config), indent=1), "json")]
    if report.stages:
        parts += ["Attach your request as `request.json`. It is left out here, since it may be private."]
    elif report.verdict.is_fault:
        parts += _how_to_see_it(report, inputs, config, workload)
    return "\n\n".join(parts) + "\n"
