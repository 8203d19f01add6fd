"""What `aria-lab diagnose` adds to resident memory, beside the size of the model's weights in float32."""

import resource
import sys
import tempfile
from pathlib import Path

import psutil
from measure import measure

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def diagnose(trace: str) -> None:
    from aria_tiny_lab.core.models.checkpoint import model_class, resolve
    from aria_tiny_lab.tool.check.saved import diagnose_file

    checkpoint = resolve(MODEL)
    model_class(checkpoint.config)  # imports are not the model's memory
    before = psutil.Process().memory_info().rss
    report = diagnose_file(MODEL, Path(trace))
    added = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    weights = 4 * checkpoint.parameters
    print(f"{report.verdict}: {added / 2**30:.2f} GiB added, {added / weights:.2f} of {weights / 2**30:.2f} GiB")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace")
        measure("-m", "aria_tiny_lab", "record", MODEL, trace, "--dtype", "float32", "--workload", "single")
        print(measure(__file__, trace).output, end="")


if __name__ == "__main__":
    diagnose(sys.argv[1]) if sys.argv[1:] else main()
