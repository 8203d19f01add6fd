"""How far does one rms_norm kernel drift from the native one, norm by norm?

The published experiment (vllm#36101) chains the norms alone, as `h = norm(h) + h`. The whole model is run too.
"""

from typing import Any

import pandas as pd
import torch
from torch import Tensor

from aria_tiny_lab.devices import device_for, device_name
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.files import DATA
from aria_tiny_lab.incidents.rms_norm.kernels import Kernel, find_kernel, get_kernel
from aria_tiny_lab.incidents.rms_norm.wiring import stream_norms, swapped_norms
from aria_tiny_lab.models.checkpoint import Checkpoint, Model
from aria_tiny_lab.models.prompts import random_tokens
from aria_tiny_lab.processes.capacity import require_memory
from aria_tiny_lab.progress import progress
from aria_tiny_lab.versions import provenance

NATIVE = get_kernel("native")
COLUMNS = ["out_max", "out_n_diff", "out_mean_diff", "h_drift_max"]
SEEDS = 8


def aiter_or_emulation() -> Kernel:
    return find_kernel("aiter") or get_kernel("truncate")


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


def _row(norm: str, out: Tensor, native_out: Tensor, h: Tensor, native_h: Tensor) -> dict[str, Any]:
    """The published columns. Like the original, they are computed in bfloat16."""
    diff = (out - native_out).abs()
    differing = diff[diff != 0]
    figures = diff.max().item(), len(differing), differing.mean().nan_to_num().item(), (h - native_h).abs().max().item()
    return {"norm": norm} | dict(zip(COLUMNS, figures, strict=True))


def chain_drift(kernel: Kernel, x: Tensor, norms: dict[str, tuple[Tensor, float]] | None = None) -> pd.DataFrame:
    """Each kernel keeps its own stream. `norms` gives each norm's weight and eps: tiny-mixtral's, unless given."""
    norms = norms or dict.fromkeys(published_table()["norm"], (torch.ones_like(x[0]), 1e-5))
    h, native_h, rows = x, x, []
    for name, (weight, eps) in norms.items():
        out, native_out = kernel(h, weight, eps), NATIVE(native_h, weight, eps)
        h, native_h = (out + h).bfloat16(), native_out + native_h
        rows.append(_row(name, out, native_out, h, native_h))
    return pd.DataFrame(rows)


def model_drift(model: Model, kernel: Kernel, ids: Tensor) -> pd.DataFrame:
    """The same columns with attention and experts between the norms, and the tokens' relative drift."""
    runs = []
    for each in (kernel, NATIVE):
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


def drift(checkpoint: Checkpoint, kernel: Kernel, published: bool = False, seed: int = 0) -> pd.DataFrame:
    """Rows for both `experiment`s, "chain" and "model". `draw` 0 is the one asked for, and the rest give the spread."""
    config = checkpoint.text_config
    if published and config.hidden_size != published_input().shape[1]:
        raise LabError(
            f"The published input is 1024 wide, and {checkpoint.name} is {config.hidden_size}. Leave it out."
        )
    device = device_for()
    require_memory(checkpoint.name, 1, device, 2.2 * checkpoint.parameters, 2**28)
    model = checkpoint.load(torch.bfloat16).to(device)
    norms = {name: (norm.weight.data.cpu(), norm.variance_epsilon) for name, norm in stream_norms(model).items()}
    parts = []
    for draw in progress(range(SEEDS), f"{kernel.name} against native", unit="seed"):
        x = published_input() if published and not draw else random_input(seed + draw, config.hidden_size)
        ids = random_tokens(config.vocab_size, 2, 32, seed + draw)
        parts.append(chain_drift(kernel, x, norms).assign(experiment="chain", draw=draw))
        parts.append(model_drift(model, kernel, ids).assign(experiment="model", draw=draw))
    table = pd.concat(parts, ignore_index=True)
    kernels = {each.name: each.origin for each in (kernel, NATIVE)}
    about = provenance(device_name(device), checkpoint.label, "bfloat16", seed, kernels, published_input=published)
    comparable = config.hidden_size == 1024 and list(norms) == list(published_table()["norm"])
    table.attrs = {"provenance": about, "kernel": kernel.name, "about": kernel.about, "comparable": comparable}
    return table


def first_draw(table: pd.DataFrame, experiment: str) -> pd.DataFrame:
    rows = table[(table["experiment"] == experiment) & (table["draw"] == 0)]
    return rows.drop(columns=["experiment", "draw"]).dropna(axis=1, how="all").reset_index(drop=True)
