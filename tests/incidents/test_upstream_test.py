import pandas as pd
import torch
from support import small_model

from aria_tiny_lab.core.models.prompts import random_tokens
from aria_tiny_lab.incidents.rms_norm.upstream_test import Candidate, enact, rate, token_table


def test_holding_the_routing_removes_the_large_errors_and_keeps_the_small():
    model = small_model("mixtral", torch.bfloat16)
    candidates = {held: Candidate("truncate", "truncate", held=held) for held in (False, True)}
    free, held = (token_table(a, b) for _, a, b in enact(model, random_tokens(200, 8, 12), candidates))
    assert len(free) == 8 * 32 and free["router_flip"].any()
    assert held["logit_error"].min() > 0 and held["logit_error"].max() < free["logit_error"].max() / 2


def test_a_rate_has_its_wilson_interval():
    assert rate(pd.Series([True] * 2 + [False] * 8)) == "2/10 = 20% (6–51)"
