"""The saved results of benchmarks/real_faults.py. That script makes them; here they are only kept in step."""

import importlib

import pytest
from support import ROOT


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return list(importlib.import_module("fault_case").all_cases().values()), importlib.import_module("fault_results")


def test_no_case_has_changed_since_it_was_confirmed(benchmark):
    cases, results = benchmark
    assert cases and [case.name for case in cases if not results.is_recreated(case)] == []


def test_the_page_shows_the_saved_results(benchmark):
    cases, results = benchmark
    assert results.PAGE.read_text() == results.page_with(cases)
