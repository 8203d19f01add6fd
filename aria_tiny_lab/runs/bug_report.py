"""A check's report as Markdown for a bug tracker, with a script that needs only vLLM and transformers."""

import json
import pprint
import re
from pathlib import Path

from aria_tiny_lab.diagnosis.report import Report
from aria_tiny_lab.dtypes import dtype_name
from aria_tiny_lab.errors import printable
from aria_tiny_lab.files import DATA
from aria_tiny_lab.processes.run_config import SECRETS, RunConfig
from aria_tiny_lab.processes.workload import Workload
from aria_tiny_lab.runs.material import Material
from aria_tiny_lab.vllm_engine.engine import llm_arguments

_FOR_THIS_MACHINE = re.compile(r"worker_cls|.*timeout_seconds|kv_cache_memory_bytes|gpu_memory_utilization|load_format")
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


def script(material: Material, config: RunConfig, workload: Workload) -> str:
    checkpoint, is_tiny = config.checkpoint, config.checkpoint.tiny_seed is not None
    adapters = {number: Path(folder).name for number, folder in workload.adapters.items()}
    requests = [
        {"ids": ids, "step": workload.arrivals.get(number, 0), "adapter": adapters.get(number)}
        for number, ids in enumerate(workload.prompts)
    ]
    settings: dict[str, object] = {
        "MODEL": checkpoint.label.removesuffix(" (stand-in)"),
        "DTYPE": dtype_name(config.dtype),
        "ENGINE": _engine_arguments(config, workload),
        "SAMPLING": {"max_tokens": workload.decode_steps + 1, "allowed_token_ids": workload.allowed_tokens},
        "REQUESTS": requests,
        "PREEMPT_AT": workload.preempt_at,
    }
    if workload.pictures:
        settings["TEXT"] = material.image.text
    if is_tiny:
        settings["PROCESSOR_FILES"] = _processor_files(checkpoint.folder) if workload.pictures else {}
    parts = {"tiny": is_tiny, "real": not is_tiny, "lora": bool(adapters), "image": bool(workload.pictures)}
    body = _PART.sub(lambda part: part[2] if parts[part[1]] else "", (DATA / "reproduce.py.txt").read_text("utf-8"))
    lines = [f"{name} = {pprint.pformat(value, width=110, compact=True)}" for name, value in settings.items()]
    return body.replace("# settings", "\n".join(lines))


def bug_report(report: Report, material: Material, config: RunConfig, workload: Workload) -> str:
    """`config` and `workload` are the least run that showed the fault."""
    about = report.provenance
    versions = [f"{name} {version}" for name, version in about["versions"].items() if version]
    facts = [f"Model: {about['model']}, in {about['dtype']}", f"Device: {about['device']}", ", ".join(versions)]
    parts = [f"# vLLM against transformers: {report.verdict}", _fenced(repr(report), "text")]
    parts += ["## Versions", _fenced("\n".join(facts), "text")]
    kind = "config" if config.checkpoint.tiny_seed is None else "shrunken config"
    parts += [f"## The {kind}", _fenced(json.dumps(_saved_config(config), indent=1), "json")]
    if report.verdict.is_fault:
        parts += [
            "## To see it with only vLLM and transformers",
            "Save the config as `config.json` beside this script. It prints the largest gap between their logprobs, "
            "and counts the tokens that transformers would not have chosen. "
            "A sound run in float32 gives about 1e-5, and none. It was generated, and this check did not run it.",
            _fenced(script(material, config, workload), "python"),
        ]
    return "\n\n".join(parts) + "\n"
