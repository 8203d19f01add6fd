"""The commands and their options."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from aria_tiny_lab.core.dtypes import DTYPE_NAMES
from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.files import read_text
from aria_tiny_lab.tool.check.settings import KERNELS
from aria_tiny_lab.tool.check.workloads import RECIPES

_MODEL = "tiny-aria, tiny-mixtral, a hub id or a folder"
_ORIGINAL = "the model that a quantised one was made from, to judge its rounding too"
_REQUEST = "your own OpenAI-style request, or one on each line, to follow through its stages"
_TEXT_BYTES = 2**20


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LabError(f"{message}. See `{self.prog} --help`.")


def _engine_argument(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    try:
        parsed = json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        parsed = value
    return key.lstrip("-").replace("-", "_"), parsed


def given_text(options: argparse.Namespace) -> str | None:
    """The content of --text FILE."""
    return read_text(options.text, _TEXT_BYTES) if options.text else None


def _add_engine_options(add: Callable[..., object]) -> None:
    add("--dtype", choices=DTYPE_NAMES, help="default: float32 on a CPU, the checkpoint's on a GPU")
    about = "an argument for vLLM, its value as JSON or text; repeatable"
    add("--engine-arg", type=_engine_argument, action="append", dest="engine_args", metavar="NAME=VALUE", help=about)
    add("--vllm", metavar="VERSION", help="a release to fetch into the cache, or latest (default: the installed one)")
    add("--python", metavar="PATH", help="run vLLM under that interpreter, which need not have this package")
    about = "on a CPU: torch (the default) stands in for vLLM's Triton kernels, and triton interprets them"
    add("--kernels", choices=KERNELS, default="torch", help=about)


def _add_check_options(add: Callable[..., object]) -> None:
    add("--tp", type=int, default=1, metavar="N", help="default: 1")
    add("--ep", action="store_true", help="give each TP rank whole experts")
    add("--pp", type=int, default=1, metavar="N", help="pipeline stages (default: 1)")
    add("--tiny", action="store_true", help="fetch no weights, and check a shrunken model with random ones")
    about = f"{', '.join(RECIPES)} (default: all that apply and fit, but for reload and overwrite)"
    add("--workload", nargs="+", action="extend", dest="workloads", metavar="NAME", help=about)
    add("--lora", metavar="FOLDER", help="an adapter that peft saved (default: seeded random ones)")


def _add_request_options(add: Callable[..., object]) -> None:
    add("--request", type=Path, metavar="FILE", help=f"{_REQUEST}. The flags of your `vllm serve` line may follow --")


def split_flags(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The lab's own arguments, and the flags of `vllm serve` that follow them after --."""
    if arguments[:1] not in (["check"], ["record"]) or "--" not in arguments:
        return arguments, []
    at = arguments.index("--")
    return arguments[:at], arguments[at + 1 :]


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="aria-lab", description="Tell a bug from rounding in LLM inference.", allow_abbrev=False)
    parser.epilog = "Exit status: 0 nothing found, 1 a fault, 2 bad input or a failed run, 3 inconclusive."
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, module: str, about: str, engine: bool = False) -> Callable[..., object]:
        """`module` holds a function of the command's name."""
        sub = commands.add_parser(name, help=about, description=f"{about[0].upper()}{about[1:]}.", allow_abbrev=False)
        sub.set_defaults(module=module, original=None, request=None)
        sub.add_argument("--json", action="store_true", help="print one JSON object instead of text")
        sub.add_argument("--out", type=Path, metavar="DIR", help="also save the data and figures there")
        if engine:
            _add_engine_options(sub.add_argument)
        return sub.add_argument

    add = command("doctor", "doctor", "say what this machine can run, and fingerprint its kernels")
    add("--build", action="store_true", help="also compile and run the interpreted kernels, which fetches 180 MB once")

    add = command("model", "experiments", "build or fetch a model, and print its folder")
    add("name", metavar="NAME", help=_MODEL)
    add("--shared-fraction", type=float, metavar="F", help="tiny-aria: the shared experts' part of the MLP, in eighths")
    add("--seed", type=int, help="tiny-mixtral: the seed of its weights")

    add = command(
        "sweep", "sweeping", "measure coherence against tensor-parallel size, as released and fixed", engine=True
    )
    add("--model", default="tiny-aria", metavar="M", help=f"{_MODEL} (default: tiny-aria)")
    add("--tp", type=int, nargs="+", action="extend", metavar="N", help="default: those of 1, 2, 4 and 8 that can run")
    add("--engine", choices=("lab", "vllm"), help="default: lab, which runs Aria alone, unless a vLLM is named")
    add("--prompt", action="append", metavar="P", help="a prompt to complete; repeatable (default: eight built in)")
    add("--text", type=Path, metavar="FILE", help="the text to score (default: eight built-in passages)")
    add("--new-tokens", type=int, default=24, metavar="N", help="the length of each completion (default: 24)")

    add = command("drift", "experiments", "measure how far an rms_norm kernel drifts from the native one")
    add("--model", default="tiny-mixtral", metavar="M", help=f"{_MODEL} (default: tiny-mixtral)")
    kernels = "aiter-gfx942, aiter-gfx942-nearest, aiter-gfx950, truncate, or another that `aria-lab doctor` lists"
    add("--kernel", metavar="K", help=f"{kernels} (default: aiter on an AMD GPU, else aiter-gfx942, else truncate)")
    add("--published-input", action="store_true", help="start from the vector of the published table")
    add("--seed", type=int, default=0, help="the first seed of the random inputs (default: 0)")

    add = command("serve", "experiments", "run `vllm serve` on loopback until interrupted", engine=True)
    add("--model", default="tiny-aria", metavar="M", help=f"{_MODEL} (default: tiny-aria)")
    add("--tp", type=int, default=4, metavar="N", help="default: 4")
    add("--port", type=int, default=8000, help="0 picks a free one (default: 8000)")
    add("--fixed", action="store_true", help="apply Aria's one-line fix")

    add = command(
        "check", "checking", "run a model in vLLM and diagnose every module against transformers", engine=True
    )
    add("model", metavar="MODEL", help=_MODEL)
    _add_check_options(add)
    _add_request_options(add)
    add("--original", metavar="MODEL", help=_ORIGINAL)

    add = command("bisect", "checking", "find the release of vLLM in which a model's verdict changed", engine=True)
    add("model", metavar="MODEL", help=_MODEL)
    add("--between", nargs=2, metavar=("OLD", "NEW"), help="default: 0.24.0 and the latest")
    _add_check_options(add)

    add = command("survey", "surveying", "check a tiny model of every architecture that vLLM has", engine=True)
    add("architectures", nargs="*", metavar="ARCHITECTURE", help="transformers' model types (default: all)")
    add("--results", type=Path, metavar="FILE", help="keep the results there, and go on from what it holds")
    add("--retry", action="store_true", help="run again those that the results file has as inconclusive")
    add("--timeout", default="600", metavar="S", help="seconds for each architecture (default: 600)")
    add("--jobs", type=int, metavar="N", help="architectures at a time (default: what cores and memory allow)")
    _add_check_options(add)

    add = command("record", "checking", "run a check's workloads in vLLM, and save their trace", engine=True)
    add("model", metavar="MODEL", help=_MODEL)
    add("trace", type=Path, metavar="TRACE", help="the file to write")
    _add_request_options(add)
    _add_check_options(add)

    add = command("diagnose", "checking", "judge a saved trace against transformers, a layer at a time")
    add("model", metavar="MODEL", help=_MODEL)
    add("trace", type=Path, metavar="TRACE", help="the file that `record` wrote")
    add("--original", metavar="MODEL", help=_ORIGINAL)
    add("--quantised", action="store_true", help="the trace is of MODEL with its weights quantised on purpose")
    about = "the prompt that was asked, or chats in a .json or .jsonl file, to check the trace's tokens; repeatable"
    add("--text", type=Path, action="append", metavar="FILE", help=about)

    add = command("compare", "judging", "judge two servers, models or files of replies by their outputs")
    add("a", metavar="A", help="the reference: http://host:port, a model, or a file of saved replies")
    add("b", metavar="B", help="the candidate, likewise")
    about = "the text to score, or chats in a .json or .jsonl file (default: eight built-in passages)"
    add("--text", type=Path, metavar="FILE", help=about)
    add("--request", type=Path, metavar="FILE", help=_REQUEST)
    add("--model", metavar="M", help="servers: the model to ask for, if they have several")
    add(
        "--dtype",
        choices=DTYPE_NAMES,
        help="the narrower side's dtype, if known; float32 and float16 let it see smaller faults",
    )
    add("--quantised", action="store_true", help="one side has quantised weights, so its errors may be larger")
    add("--moe", action="store_true", help="the model has routers, so a few scattered positions may change experts")
    add("--timeout", default="60", metavar="S", help="servers: seconds for each request (default: 60)")
    return parser
