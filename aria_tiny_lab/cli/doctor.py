"""What this machine can run, and what its real kernels do: a report short enough to send upstream."""

import shlex
from argparse import Namespace
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F

from aria_tiny_lab.cli.output import Result
from aria_tiny_lab.core.casts import Rounding
from aria_tiny_lab.core.devices import device_for, device_name, gpu_count, rocm_architecture
from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.processes.capacity import GIB, free_memory
from aria_tiny_lab.core.versions import provenance
from aria_tiny_lab.incidents.rms_norm.experiment import cells_matched, chain_drift, count_differences, published_input
from aria_tiny_lab.incidents.rms_norm.fingerprint import fingerprint
from aria_tiny_lab.incidents.rms_norm.kernels import KERNELS, MACHINE_CODE, Kernel, get_kernel
from aria_tiny_lab.vllm_engine import releases
from aria_tiny_lab.vllm_engine.engine import why_not
from aria_tiny_lab.vllm_engine.runtime import Runtime


def _torch_kernel() -> Kernel:
    def plain(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        return F.rms_norm(x, x.shape[-1:], weight, eps)

    def fused(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float) -> tuple[torch.Tensor, ...]:
        return plain(x + residual, weight, eps), x + residual

    return Kernel("torch", "torch.nn.functional.rms_norm", plain, fused, real=True, device=device_for())  # type: ignore[arg-type]


def _against_interpreted(aiter: Kernel) -> tuple[dict[str, Any], list[str]]:
    """AITER on this GPU against the same source in our interpreter, if we can build it for this chip."""
    twin = f"aiter-{rocm_architecture()}"
    if twin not in KERNELS:
        return {}, []
    try:
        differing, compared = count_differences(aiter, get_kernel(twin))
    except LabError as error:
        return {}, [f"    It was not compared with {twin}. {error}"]
    counts = {"kernel": twin, "differing": differing, "compared": compared}
    return {"against_interpreted": counts}, [f"    {differing} of {compared:,} outputs differ in a bit from {twin}."]


def _examine(name: str, build: bool) -> tuple[dict[str, Any], list[str]]:
    try:
        kernel = _torch_kernel() if name == "torch" else get_kernel(name)
        entry = {"available": True, "origin": kernel.origin, "about": kernel.about}
        lines = [f"  {name} ({kernel.origin}): {kernel.about}"]
        if not kernel.real or (name in MACHINE_CODE and not build):
            return entry, lines
        plain = fingerprint(kernel)
        fused = fingerprint(lambda x, weight, eps: kernel.fused_add(x, torch.zeros_like(x), weight, eps)[0])
        cells = int(cells_matched(chain_drift(kernel, published_input())).to_numpy().sum())
    except Exception as error:  # a real kernel can fail in any way, and the rest of the report is still wanted
        reason = str(error) if isinstance(error, LabError) else one_line(error)
        return {"available": False, "reason": reason}, [f"  {name}: cannot run. {reason}"]
    lines += [
        f"    plain: {plain}",
        f"    fused: {fused}",
        f"    gives {cells} of the 20 cells published in vllm#36101",
    ]
    if name == "aiter":
        agrees = plain.rounding == Rounding.TRUNCATE and plain.accumulation == "float32"
        lines.append(f"    This {'agrees' if agrees else 'does not agree'} with the book's account of AITER on gfx942.")
    if name == "aiter" and build:
        counts, more = _against_interpreted(kernel)
        entry, lines = entry | counts, lines + more
    return entry | {"plain": asdict(plain), "fused": asdict(fused), "published_cells": cells}, lines


def doctor(options: Namespace) -> Result:
    device, gpus = device_for(), gpu_count()
    found = {name: _examine(name, options.build) for name in (*KERNELS, "torch")}
    origins = {name: entry["origin"] for name, (entry, _) in found.items() if entry["available"]}
    about = provenance(device_name(device), dtype="bfloat16", seed=0, kernels=origins)
    architecture = rocm_architecture()
    vllm = why_not() or ("ready, on GPUs" if gpus else "ready, on the CPU through the lab's plugin")
    vllm += "" if why_not() else "".join(f" ({note})" for note in Runtime().notes())
    cached = releases.in_cache()
    engines = {
        "lab": f"ready, on GPUs up to TP={gpus} and on the CPU above" if gpus else "ready, on the CPU",
        "vllm": vllm,
    }
    machine = {"gpus": gpus, "architecture": architecture, "free_memory_gib": round(free_memory() / GIB, 1)}
    lines = [
        f"Device: {about['device']}{f' ({architecture})' if architecture else ''}; {gpus} GPUs; "
        f"{machine['free_memory_gib']} GiB of memory free",
        "Versions: " + ", ".join(f"{name} {version}" for name, version in about["versions"].items() if version),
        "Engines:",
        *(f"  {name}: {state}" for name, state in engines.items()),
        "Cached releases of vLLM:" if cached else "No release of vLLM is cached. --vllm VERSION fetches one.",
        *(
            f"  {each.name}: {each.size / 2**20:.0f} MiB. To remove it: rm -r {shlex.quote(str(each.folder))}"
            for each in cached
        ),
        "rms_norm kernels (fingerprints are taken here, at width 1024):",
        *(line for _, lines in found.values() for line in lines),
    ]
    if not options.build:
        lines.append("The kernels that are compiled for an AMD GPU were not run. `aria-lab doctor --build` runs them.")
    kernels = {name: entry for name, (entry, _) in found.items()}
    kept = [{"version": each.name, "folder": str(each.folder), "bytes": each.size} for each in cached]
    return Result(
        lines, {"machine": machine, "engines": engines, "releases": kept, "kernels": kernels, "provenance": about}
    )
