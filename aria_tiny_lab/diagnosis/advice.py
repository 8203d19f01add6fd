"""What a reader should do about a fault."""

from aria_tiny_lab.diagnosis.findings import Finding, Gravity

_BY_PLACE = {
    "prompt": "compare the two sides' tokenizers and chat templates. No change to the model can make up for them.",
    "sampler": "look at the code that picks a token from the logits, and at the sampling settings that it was given.",
    "text": "look at the code that turns tokens into text and decides where to stop.",
    "parser": "look at the server's parser for tool calls and reasoning.",
    "image processor": "compare the two image processors and their settings.",
    "compiled graph": "run the model uncompiled until this is fixed, and compile one part at a time to narrow it down.",
}
_BY_KIND = {
    "overflow": "keep that value in bfloat16 or float32, which have a far wider range.",
    "other weights": "look at how that weight is loaded.",
    "ranks disagree": "look for a missing or misplaced all-reduce in that module.",
    "decoding": "look at what that module writes to its cache and reads from it, and at the positions that it uses.",
}


def next_step(fault: Finding, has_modules: bool) -> str:
    """`has_modules` says that the model was compared module by module, and not by its outputs alone."""
    if step := _BY_PLACE.get(fault.place or ""):
        return step
    if not has_modules:
        return "run `aria-lab check` or `diagnose` on this model, since outputs alone cannot say which module is wrong."
    if step := _BY_KIND.get(fault.kind or ""):
        return step
    if fault.gravity == Gravity.LOST_BITS:
        return "the formula is right, so use a kernel or a setting that keeps more bits there, or decide to accept it."
    return f"compare the candidate's code for {fault.site} with the reference's. A wider dtype will not mend this."
