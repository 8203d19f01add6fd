import pytest
import torch

from aria_tiny_lab.tool.diagnosis import thresholds as t
from aria_tiny_lab.tool.diagnosis.evidence import in_floors


@pytest.mark.parametrize(
    ("in_baseline", "in_candidate", "is_wrong"),
    [(1e-4, 1e-4, False), (1e-4, -2e-4, False), (1e-2, 1e-2, False), (0, 1e-4, True), (1e-4, 1e-3, True)],
)
def test_a_lone_error_is_excused_only_if_the_sound_run_has_one_as_large(in_baseline, in_candidate, is_wrong):
    generator = torch.Generator().manual_seed(0)
    exact, *noises = torch.randn(3, 256, 576, generator=generator, dtype=torch.float64)
    baseline, candidate = (exact + 2e-7 * noise for noise in noises)
    baseline[30, 507] += in_baseline
    candidate[30, 507] += in_candidate
    errors = in_floors(candidate, baseline, exact, exact.norm(dim=-1), t.LEAST_EPS)
    assert (errors > t.WRONG_ENTRY).nonzero().tolist() == [[30, 507]] * is_wrong
