import pytest
from bs4 import BeautifulSoup

from aria_tiny_lab.course import blame_table, look_up, page, reason_table, recorded_run, run_directory
from aria_tiny_lab.course.survey_pages import finding_anchor
from aria_tiny_lab.tool.survey.findings import FINDINGS

RUNS = [recorded_run(name) for name in ("single", "all", "book")]
GRAVITY = ["rounding noise", "inconclusive", "precision defect", "logic bug"]


@pytest.fixture
def rows(monkeypatch):
    shown = []
    monkeypatch.setattr(look_up, "show_html", lambda markup, _: shown.append(markup))
    run_directory(RUNS[0], "", *RUNS[1:])
    return {row["id"].removeprefix("model-"): row for row in BeautifulSoup(shown[0], "html.parser").select("tbody tr")}


def test_each_row_has_the_gravest_saved_verdict_and_a_command_for_a_run_that_gave_it(rows):
    assert rows.keys() == {name for run in RUNS for name in run.rows}
    for name, row in rows.items():
        verdict = max((run.rows[name]["verdict"] for run in RUNS if name in run.rows), key=GRAVITY.index)
        *_, release, _, tp, _, workload = row.pre.text.split()
        assert row.select("td")[1].text.startswith(f"{verdict} in vLLM {release}")
        named = [run for run in RUNS if (run.settings["versions"]["vllm"], run.settings["tp"]) == (release, int(tp))]
        assert verdict in [run.rows[name]["workloads"].get(workload, run.rows[name]["verdict"]) for run in named]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("zaya", "--vllm 0.36.0 --tp 1 --workload reuse"),
        ("paligemma", "--vllm 0.36.0 --tp 1 --workload image"),
        ("aria", "--vllm 0.24.0 --tp 2 --workload single"),
    ],
)
def test_a_fault_that_one_short_request_misses_is_shown(rows, name, options):
    assert "logic bug" in rows[name].text and rows[name].pre.text.endswith(options)


def test_every_link_has_a_row_or_an_entry_to_land_on(rows):
    tables = blame_table(*RUNS[:2]), reason_table(*RUNS)
    targets = {anchor for table in tables for anchor in table.attrs[page.ANCHORS].values()}
    targets |= {finding_anchor(finding) for finding in FINDINGS if finding.places}
    links = {link["href"].removeprefix("#") for row in rows.values() for link in row.select("a")}
    assert len(links) > 20 and links <= targets
    assert not any("not known" in row.text for row in rows.values())
