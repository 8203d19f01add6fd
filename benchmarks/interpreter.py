"""What the interpreted kernels cost, against the emulation, and what running all waves together saves.

With --every-instance it also compiles each of AITER's instances in each build, and holds it to the emulation. That
takes about half an hour the first time.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from aria_tiny_lab.incidents.rms_norm import Rounding, count_differences, emulate, get_kernel
from aria_tiny_lab.incidents.rms_norm.kernels import MI300, Kernel
from aria_tiny_lab.incidents.rms_norm.machine_code.aiter_norm import BUILDS, instance_for
from aria_tiny_lab.incidents.rms_norm.machine_code.tensors import WIDEST

ROWS, WIDTH, ROUNDS = 256, 1024, 5
TWINS = {"aiter-gfx942": "truncate", "vllm-gfx942": "native", "triton-truncate-gfx942": "truncate"}


def cpu_seconds(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def compare_speed(kernel: Kernel, twin: Kernel, fused: bool) -> str:
    x, residual, weight = torch.randn(3, ROWS, WIDTH, generator=torch.Generator().manual_seed(0)).bfloat16()

    def call(each: Kernel, rows: slice) -> object:
        return each.fused_add(x[rows], residual[rows], weight[0], 1e-5) if fused else each(x[rows], weight[0], 1e-5)

    call(kernel, slice(1))  # this compiles it
    rounds = []
    for _ in range(ROUNDS):
        together = cpu_seconds(lambda: call(kernel, slice(None)))
        emulated = cpu_seconds(lambda: call(twin, slice(None)))
        one_row = cpu_seconds(lambda: call(kernel, slice(1)))
        rounds.append((together, together / emulated, ROWS * one_row / together))
    seconds, slowdown, saving = map(statistics.median, zip(*rounds, strict=True))
    return f"{1e3 * seconds:.0f} ms, {slowdown:.0f} times the emulation, {saving:.0f} times faster than row by row"


def check_every_instance() -> None:
    widths = sorted({instance_for(width, fused=False): width for width in range(1, WIDEST + 1)}.values())
    rounding = emulate("AITER, rounding to nearest", replace(MI300, rounding=Rounding.NEAREST_EVEN))
    for build in BUILDS:
        twin = get_kernel("truncate") if build == "aiter-gfx942" else rounding
        differing, compared = count_differences(get_kernel(build), twin, widths)
        print(f"{build}, {len(widths)} instances: {differing} of {compared:,} outputs differ from the emulation")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every-instance", action="store_true")
    every_instance = parser.parse_args().every_instance
    torch.set_num_threads(1)
    for name, twin in TWINS.items():
        for fused in (False, True):
            speed = compare_speed(get_kernel(name), get_kernel(twin), fused)
            print(f"{name}, {'fused' if fused else 'plain'}, {ROWS} rows of {WIDTH}: {speed}", flush=True)
        differing, compared = count_differences(get_kernel(name), get_kernel(twin))
        print(f"{name}: {differing} of {compared:,} outputs differ from {twin}", flush=True)
    if every_instance:
        check_every_instance()


if __name__ == "__main__":
    main()
