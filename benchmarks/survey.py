"""`aria-lab survey` from a cold process. Arguments go to it, in place of `--vllm latest --workload single`."""

import json
import sys

from measure import measure

from aria_tiny_lab.cli.judging import STATUS

DEFAULT = ["--vllm", "latest", "--workload", "single"]

if __name__ == "__main__":
    run = measure("-m", "aria_tiny_lab", "survey", "--json", *sys.argv[1:] or DEFAULT, statuses=(*STATUS.values(),))
    result = json.loads(run.output)
    cpu_minutes = sum(row["cpu_seconds"] for row in result["rows"]) / 60
    print(f"{len(result['rows'])} architectures: {run.seconds / 60:.1f} minutes, {cpu_minutes:.1f} of CPU time")
    print(f"{run.peak_gib:.1f} GiB at the peak")
    for group, count in result["counts"].items():
        print(group, count)
