"""Aria turns to garbage above TP=1, because its shared experts are all-reduced twice.

Read in this order: `model` builds the stand-in; `layers` and `sharded` shard it as vLLM does, bug included; `engine`
runs that on real ranks; `fix` is the one line; `experiment` sweeps TP; and `figure` draws the result.
"""

from aria_tiny_lab._lazy import lazy_names

__getattr__, __all__ = lazy_names(
    __name__,
    {
        "incidents.aria.all_reduce": "Reducer reduce_twice",
        "incidents.aria.engine": "LabEngine",
        "incidents.aria.experiment": "sweep",
        "incidents.aria.figure": "coherence_figure",
        "incidents.aria.fix": "set_fixed",
        "incidents.aria.layout": "text_shapes",
        "incidents.aria.model": "DONOR tiny_aria",
        "incidents.aria.weights": "Weights",
    },
)
