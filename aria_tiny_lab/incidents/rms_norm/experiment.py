"""How far does one rms_norm kernel drift from the native one, norm by norm?

The published experiment (vllm#36101) chains the norms alone, as `h = norm(h) + h`. The whole model is run too.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from aria_tiny_lab.core.devices import device_for, device_name
from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.files import DATA
from aria_tiny_lab.core.models.checkpoint import Checkpoint, Model, resolve
from aria_tiny_lab.core.models.prompts import random_tokens
from aria_tiny_lab.core.processes.capacity import require_memory
from aria_tiny_lab.core.progress import progress
from aria_tiny_lab.core.versions import provenance
from aria_tiny_lab.incidents.rms_norm.kernels import Kernel, default_kernel, find_kernel, get_kernel
from aria_tiny_lab.incidents.rms_norm.wiring import require_swappable, stream_norms, swapped_norms

COLUMNS = ["out_max", "out_n_diff", "out_mean_diff", "h_drift_max"]
SEEDS = 8
COMPARED_WIDTHS = (576, 1024, 4096)  # those of SmolLM2, tiny-mixtral and Mixtral; AITER has an instance for each
_COMPARED_VALUES = 2**18  # at each width


def aiter_or_emulation() -> Kernel:
    """AITER on an AMD GPU, and otherwise the emulation, which is fast enough for large sweeps."""
    return find_kernel("aiter") or get_kernel("truncate")


def _as_kernel(kernel: Kernel | str) -> Kernel:
    return kernel if isinstance(kernel, Kernel) else get_kernel(kernel)


def published_table() -> pd.DataFrame:
    return pd.read_csv(DATA / "published_drift.csv")


def published_input() -> Tensor:
    """`torch.manual_seed(0); torch.randn(1, 1024)` in bfloat16, as a ROCm GPU draws it. Regenerated, not recorded."""
    words = [int(word, 16) for word in (DATA / "published_input.hex").read_text().split()]
    return torch.tensor([words]).to(torch.int16).view(torch.bfloat16)


def random_input(seed: int, width: int = 1024) -> Tensor:
    return torch.randn(1, width, generator=torch.Generator().manual_seed(seed)).bfloat16()


def cells_matched(rows: pd.DataFrame) -> pd.DataFrame:
    """Which cells equal the published ones, to the six decimals that were printed."""
    return rows[COLUMNS].map("{:.6f}".format) == published_table()[COLUMNS].map("{:.6f}".format)


def count_differences(a: Kernel, b: Kernel, widths: Sequence[int] = COMPARED_WIDTHS, seed: int = 0) -> tuple[int, int]:
    """How many outputs of two kernels differ in any bit, plain and fused, and how many were compared."""
    generator = torch.Generator().manual_seed(seed)
    differing = compared = 0
    for width in widths:
        x, residual = torch.randn(2, _COMPARED_VALUES // width, width, generator=generator).bfloat16()
        weight = torch.randn(width, generator=generator).bfloat16()
        ours, theirs = ([each(x, weight, 1e-5), *each.fused_add(x, residual, weight, 1e-5)] for each in (a, b))
        differing += int((torch.stack(ours).view(torch.int16) != torch.stack(theirs).view(torch.int16)).sum())
        compared += len(ours) * x.numel()
    return differing, compared


def _row(norm: str, out: Tensor, native_out: Tensor, h: Tensor, native_h: Tensor) -> dict[str, Any]:
    """The published columns. Like the original, they are computed in bfloat16."""
    diff = (out - native_out).abs()
    differing = diff[diff != 0]
    figures = diff.max().item(), len(differing), differing.mean().nan_to_num().item(), (h - native_h).abs().max().item()
    return {"norm": norm} | dict(zip(COLUMNS, figures, strict=True))


def chain_drift(kernel: Kernel | str, x: Tensor, norms: dict[str, tuple[Tensor, float]] | None = None) -> pd.DataFrame:
    """Each kernel keeps its own stream. `norms` gives each norm's weight and eps: tiny-mixtral's, unless given."""
    norms = norms or dict.fromkeys(published_table()["norm"], (torch.ones_like(x[0]), 1e-5))
    kernel = _as_kernel(kernel)
    native = get_kernel(kernel.native)
    h, native_h, rows = x, x, []
    for name, (weight, eps) in norms.items():
        out, native_out = kernel(h, weight, eps), native(native_h, weight, eps)
        h, native_h = (out + h).bfloat16(), native_out + native_h
        rows.append(_row(name, out, native_out, h, native_h))
    return pd.DataFrame(rows)


def model_drift(model: Model, kernel: Kernel, ids: Tensor) -> pd.DataFrame:
    """The same columns with attention and experts between the norms, and the tokens' relative drift."""
    runs = []
    for each in (kernel, get_kernel(kernel.native)):
        with torch.no_grad(), swapped_norms(model, each) as seen:
            model.get_decoder()(ids.to(model.device), use_cache=False)
        runs.append(seen)
    rows = []
    for name, (out, h) in runs[0].items():
        native_out, native_h = runs[1][name]
        relative = (out.float() - native_out.float()).norm(dim=-1) / native_out.float().norm(dim=-1)
        more = {"out_relative_median": relative.median().item(), "out_relative_max": relative.max().item()}
        rows.append(_row(name, out, native_out, h, native_h) | more)
    return pd.DataFrame(rows)


def drift(
    checkpoint: Checkpoint | str | Path = "tiny-mixtral",
    kernel: Kernel | str | None = None,
    published: bool = False,
    seed: int = 0,
) -> pd.DataFrame:
    """How far `kernel` drifts from vLLM's native one, in a model. Both can be given by name.

    With no kernel, `default_kernel` chooses, and `attrs` says which it was. There are rows for two `experiment`s:
    "chain" is the norms alone, and "model" the whole model. `draw` 0 is the input asked for, which with `published` is
    that of the published table. The other draws give the spread.
    """
    chosen = None if kernel is None else _as_kernel(kernel)
    described = checkpoint if isinstance(checkpoint, Checkpoint) else resolve(checkpoint, weights=False)
    require_swappable(described.config)
    config = described.text_config
    if published and config.hidden_size != published_input().shape[1]:
        raise LabError(f"The published input is 1024 wide, and {described.name} is {config.hidden_size}. Leave it out.")
    kernel = chosen or default_kernel(config.hidden_size)
    native = get_kernel(kernel.native)
    for each in (kernel, native):  # a kernel that cannot be built should fail before any weights are fetched
        each.prepare(config.hidden_size)
    checkpoint = checkpoint if isinstance(checkpoint, Checkpoint) else resolve(checkpoint)
    device = device_for()
    require_memory(checkpoint.name, 1, device, 2.2 * checkpoint.parameters, 2**28)
    model = checkpoint.load(torch.bfloat16).to(device)
    norms = {name: (norm.weight.data.cpu(), norm.variance_epsilon) for name, norm in stream_norms(model).items()}
    parts = []
    for draw in progress(range(SEEDS), f"{kernel.name} against {native.name}", unit="seed"):
        x = published_input() if published and not draw else random_input(seed + draw, config.hidden_size)
        ids = random_tokens(config.vocab_size, 2, 32, seed + draw)
        parts.append(chain_drift(kernel, x, norms).assign(experiment="chain", draw=draw))
        parts.append(model_drift(model, kernel, ids).assign(experiment="model", draw=draw))
    table = pd.concat(parts, ignore_index=True)
    kernels = {each.name: each.origin for each in (kernel, native)}
    about = provenance(device_name(device), checkpoint.label, "bfloat16", seed, kernels, published_input=published)
    comparable = config.hidden_size == 1024 and list(norms) == list(published_table()["norm"])
    table.attrs = {"provenance": about, "kernel": kernel.name, "about": kernel.about, "comparable": comparable}
    table.attrs |= {"native": native.name, "label": kernel.label, "ran_on": device_name(kernel.device or device)}
    return table


def first_draw(table: pd.DataFrame, experiment: str) -> pd.DataFrame:
    rows = table[(table["experiment"] == experiment) & (table["draw"] == 0)]
    return rows.drop(columns=["experiment", "draw"]).dropna(axis=1, how="all").reset_index(drop=True)
