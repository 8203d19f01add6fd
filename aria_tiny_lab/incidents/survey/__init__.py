"""Is Aria the only one? A check of each of vLLM's architectures.

`findings` has the configs and the causes that were followed to their source, `fixes` proves each cause on a live
model, `experiment` runs those configs at several TP sizes, and `figure` draws the result.

`aria-lab survey` goes wider. `registry` lists what a release shares with transformers, `subjects` finds each a config,
`census` checks them, `results` keeps the rows, and `blame` says who is at fault.
"""

from aria_tiny_lab._lazy import lazy_names

__getattr__, __all__ = lazy_names(
    __name__,
    {
        "incidents.survey.experiment": "survey",
        "incidents.survey.figure": "matrix",
        "incidents.survey.findings": "CONTROL FINDINGS NEWEST architectures single_causes",
        "incidents.survey.results": "recorded_run",
    },
)
