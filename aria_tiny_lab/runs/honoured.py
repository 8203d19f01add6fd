"""What the user handed in and the run cannot honour. Each is a doubt, so the verdict cannot be clean."""

from aria_tiny_lab.diagnosis.findings import Finding, doubt
from aria_tiny_lab.models import hub
from aria_tiny_lab.models.checkpoint import Checkpoint, model_class
from aria_tiny_lab.processes.run_config import EngineArguments
from aria_tiny_lab.runs.options import Options

NOT_HONOURED = "not honoured"

_EAGER = "a check runs no compiled graph"
_TOKENS = "a check hands vLLM token ids, and tries only the checkpoint's own tokenizer. `compare` tries a server's"
_ONE_REVISION = "the lab fetches the main revision itself. Download the one that you want, and give its folder"
# Engine arguments that vLLM accepts and that change nothing in a check, each with the reason.
_WITHOUT_EFFECT = {
    **dict.fromkeys(("compilation_config", "cudagraph_capture_sizes", "max_cudagraph_capture_size"), _EAGER),
    **dict.fromkeys(("tokenizer", "tokenizer_mode", "tokenizer_revision"), _TOKENS),
    **dict.fromkeys(("revision", "code_revision"), _ONE_REVISION),
    "optimization_level": _EAGER,
}
_DEFAULTS: tuple[object, ...] = (None, "auto", "main", 0, {})  # with one of these, an argument asks for nothing
_OWN_MODEL = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModel")


def not_honoured(sentence: str) -> Finding:
    return doubt(NOT_HONOURED, sentence)


def _own_code(checkpoint: Checkpoint, arguments: EngineArguments) -> list[Finding]:
    """Many checkpoints still name code that transformers has since taken in, under the same name."""
    named = getattr(checkpoint.config, "auto_map", None) or {}
    own = next((str(named[key]) for key in (*_OWN_MODEL, "AutoConfig") if key in named), None)
    ours = model_class(checkpoint.config).__name__
    if own is None:
        return []
    is_taken_in = own.rpartition(".")[2].lower() in (ours.lower(), type(checkpoint.config).__name__.lower())
    if is_taken_in and not arguments.get("trust_remote_code"):
        return []
    sentence = (
        f"The model's own code ({own}) is never run: the reference is transformers' {ours}, "
        "and the lab cannot tell whether the two compute the same."
    )
    return [not_honoured(sentence)]


def _mistral_format(checkpoint: Checkpoint, options: Options) -> list[Finding]:
    """Of a hub model, `--tiny` fetches no weights, so there its params.json is the only sign."""
    has_weights = hub.mistral_files(checkpoint.folder) or not checkpoint.is_local
    is_mistrals = has_weights and (checkpoint.folder / hub.MISTRAL_CONFIG).exists()
    if not (options.tiny and is_mistrals) or options.engine_args.get("config_format") == "hf":
        return []
    sentence = (
        f"vLLM serves this model from Mistral's own {hub.MISTRAL_CONFIG} and weights, and --tiny shrinks config.json. "
        "Leave out --tiny, or add --engine-arg config_format=hf if that is how you serve it."
    )
    return [not_honoured(sentence)]


def _settings(arguments: EngineArguments, switched_off: list[str]) -> list[Finding]:
    reasons = {name: "vLLM turned it off for this model or this machine" for name in switched_off} | _WITHOUT_EFFECT
    given = [name for name in reasons if arguments.get(name) not in _DEFAULTS]
    return [not_honoured(f"The engine argument {name} was not exercised: {reasons[name]}.") for name in given]


def _overrides(checkpoint: Checkpoint, arguments: EngineArguments) -> list[Finding]:
    """Naming another of vLLM's classes does not change the model."""
    overrides, config = arguments.get("hf_overrides") or {}, checkpoint.config.to_dict()
    if isinstance(overrides, dict):
        changed = {name for name, value in overrides.items() if config.get(name) != value}
        if changed <= {"architectures"}:
            return []
    sentence = "hf_overrides changed the config for vLLM and not for the reference. Put the changed config in a folder."
    return [not_honoured(sentence)]


def doubts_about(checkpoint: Checkpoint, options: Options, switched_off: list[str]) -> list[Finding]:
    """`checkpoint` is as the user gave it. `switched_off` are the arguments that the started engine had as False."""
    arguments = options.engine_args
    of_the_model = _own_code(checkpoint, arguments) + _mistral_format(checkpoint, options)
    return of_the_model + _overrides(checkpoint, arguments) + _settings(arguments, switched_off)
