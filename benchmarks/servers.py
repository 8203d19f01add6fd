"""`compare` on a real llama.cpp against the hub model: sound, quantised and misconfigured."""

from aria_tiny_lab.core.models.hub import DONOR
from aria_tiny_lab.course import PASSAGES, compare, llama_server, smollm2_gguf

RUNS = [("F16", []), ("F16", ["--rope-freq-base", "10000"]), ("Q8_0", []), ("Q4_0", [])]


def main() -> None:
    for kind, arguments in RUNS:
        with llama_server(smollm2_gguf(kind), *arguments) as url:
            report = compare(DONOR, url, PASSAGES[0], quantised=kind != "F16")
        errors = report.table["error"]
        print(kind, *arguments, f"{len(errors)} positions, typically {errors.median():.2g} nats: {report.verdict}")


if __name__ == "__main__":
    main()
