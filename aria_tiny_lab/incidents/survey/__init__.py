"""Is Aria the only one? A check of each of vLLM's architectures.

`findings` has the configs and the causes that were followed to their source, `fixes` proves each cause on a live
model, `experiment` runs them all, and `figure` draws the result.
"""

from aria_tiny_lab._lazy import lazy_names

__getattr__, __all__ = lazy_names(
    __name__,
    {
        "incidents.survey.experiment": "survey",
        "incidents.survey.figure": "matrix",
        "incidents.survey.findings": "CONTROL FINDINGS NEWEST architectures single_causes",
    },
)
