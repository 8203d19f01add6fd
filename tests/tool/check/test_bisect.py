import json
import math

import pytest
from hypothesis import given, strategies as st
from support import RECENT

from aria_tiny_lab.cli import run
from aria_tiny_lab.tool.check.bisect import CANNOT_RUN, Trial, search
from aria_tiny_lab.vllm_engine import releases


def bisected(count, change, broken=()):
    def attempt(version):
        if int(version) in broken:
            return Trial(version, CANNOT_RUN, reason="it crashed")
        return Trial(version, "old" if int(version) < change else "new")

    return search(list(map(str, range(count))), attempt)


@given(st.integers(2, 40), st.data())
def test_the_change_is_found_in_few_trials(count, data):
    change = data.draw(st.integers(1, count - 1))
    found = bisected(count, change)
    assert (found.before.version, found.after.version) == (str(change - 1), str(change))
    assert len(found.trials) <= 2 + math.ceil(math.log2(count - 1))


@given(st.integers(0, 12), st.sets(st.integers(0, 11)))
def test_a_release_that_cannot_run_is_named_and_never_blamed(change, broken):
    found = bisected(12, change, broken)
    old, new = set(range(change)) - broken, set(range(change, 12)) - broken
    if old and new:
        assert (int(found.before.version), int(found.after.version)) == (max(old), min(new))
        assert found.skipped_between == list(map(str, range(max(old) + 1, min(new))))
    else:
        assert found.after is None


@pytest.mark.vllm
def test_aria_was_fixed_when_its_own_file_went(capsys, monkeypatch):
    """Between the two releases that the other tests use. benchmarks/releases.py takes them all."""
    monkeypatch.setattr(releases, "published", lambda: [releases.OLDEST, releases.parse(RECENT)])
    arguments = ["--tp", "2", "--workload", "single", "--json"]
    assert run(["bisect", "tiny-aria", *arguments]) == 1
    found = json.loads(capsys.readouterr().out)
    assert [(row["version"], row["verdict"]) for row in found["rows"]] == [
        ("0.24.0", "logic bug"),
        ("0.35.0", "rounding noise"),
    ]
    assert found["changed_in"] == "0.35.0" and "shared_experts counted 2.00 times" in found["cause"]
    assert "-class AriaTextMoELayer" in found["diff"]
