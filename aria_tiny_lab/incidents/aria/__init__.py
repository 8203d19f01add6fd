"""Aria turns to garbage above TP=1, because its shared experts are all-reduced twice.

Read in this order: `model` builds the stand-in; `layers` and `sharded` shard it as vLLM does, bug included; `engine`
runs that on real ranks; `fix` is the one line; `experiment` sweeps TP; and `figure` draws the result.
"""

from typing import TYPE_CHECKING

from aria_tiny_lab.core.lazy import lazy_names

if TYPE_CHECKING:
    from aria_tiny_lab.incidents.aria.all_reduce import Reducer as Reducer, reduce_twice as reduce_twice
    from aria_tiny_lab.incidents.aria.engine import LabEngine as LabEngine
    from aria_tiny_lab.incidents.aria.experiment import sweep as sweep
    from aria_tiny_lab.incidents.aria.figure import coherence_figure as coherence_figure
    from aria_tiny_lab.incidents.aria.fix import set_fixed as set_fixed
    from aria_tiny_lab.incidents.aria.model import DONOR as DONOR, tiny_aria as tiny_aria
    from aria_tiny_lab.incidents.aria.weights import Weights as Weights, text_shapes as text_shapes
else:
    __getattr__, __all__ = lazy_names(__name__, __file__)
