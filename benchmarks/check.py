"""`aria-lab check --tiny` from a cold process, beside the time that importing vLLM alone takes."""

from measure import measure

if __name__ == "__main__":
    floor = measure("-c", "from vllm import LLM").seconds
    for model in ("ibm-granite/granite-3.1-1b-a400m-instruct", "tiny-aria"):
        run = measure("-m", "aria_tiny_lab", "check", model, "--tiny", "--tp", 2, statuses=(0, 1))
        print(f"{model}: {run.seconds:.0f} s, {run.seconds / floor:.1f} times the import; {run.output.splitlines()[0]}")
