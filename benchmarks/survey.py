"""The whole survey from a cold process: every architecture at TP 1, 2 and 4."""

from measure import measure

SURVEY = """
from aria_tiny_lab.vllm_engine.engine import VllmEngine
from aria_tiny_lab.incidents.survey.experiment import survey

with VllmEngine() as engine:
    print(len(survey(engine)))
"""

if __name__ == "__main__":
    run, bare = measure("-c", SURVEY), measure("-c", "from vllm import LLM")
    print(
        f"{run.output.strip()} cells: {run.seconds:.0f} s, {run.seconds / bare.seconds:.1f} times a bare import of vLLM"
    )
