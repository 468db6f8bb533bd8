"""The committed results of the projects' studies."""

import json
from dataclasses import replace

import pytest

from tests.support import ROOT, write_text_file
from weedet_mm.errors import UserError
from weedet_mm.study.definition.study_file import load_study
from weedet_mm.study.report.footnotes import build_footnotes
from weedet_mm.study.report.records import load_results
from weedet_mm.study.report.tables import Tables

STUDY_PATHS = sorted(ROOT.glob("projects/*/results/*.yaml"))
THREE_MODULES = "RevCol + C2fDWR + Slimneck"


@pytest.mark.parametrize("path", STUDY_PATHS, ids=lambda path: path.stem)
def test_project_readme_matches_committed_results(path):
    study, results = load_study(path), load_results(path.with_suffix(".json"))
    assert {row["name"]: [run["seed"] for run in row["runs"]] for row in results["rows"]} == {
        row.name: row.seeds for row in study.experiments
    }
    tables = {table.name: table.rows for table in Tables(results, build_footnotes(results))}
    readme = (path.parents[1] / "README.md").read_text("utf-8").splitlines()
    for row in tables["accuracy"]:
        cells = [f"| {row[key].text} |" for key in ("Model", "mAP50", "mAP50-95")]
        assert any(all(cell in line for cell in cells) for line in readme), cells
    for row in tables["differences"]:
        if row["Score"].text == "mAP50-95":
            assert any(row["Change"].text in line for line in readme), row


@pytest.mark.parametrize(
    ("study_name", "undertrained", "model", "verdict"),
    [
        ("comparison", [], "YOLOv8n", "better"),
        ("comparison", ["YOLOv8n"], "YOLOv8n", "better"),
        ("comparison", ["RVDR-YOLOv8"], "YOLOv8n", "cannot tell: undertrained"),
        ("comparison", ["RVDR-YOLOv8"], "RetinaNet", "within noise"),
        ("ablation", ["YOLOv8n"], THREE_MODULES, "worse"),
        ("ablation", [THREE_MODULES], THREE_MODULES, "cannot tell: undertrained"),
    ],
)
def test_differences_table_gives_no_verdict_against_undertrained_model(
    study_name, undertrained, model, verdict
):
    results = load_results(ROOT / f"projects/rvdr/results/{study_name}.json")
    footnotes = replace(build_footnotes(results), undertrained=undertrained)
    rows = Tables(results, footnotes).differences()[1]
    row = next(row for row in rows if row["Model"].text == footnotes.labels[model])
    assert row["Verdict"].text == verdict


def test_footnotes_show_display_text_for_stored_conditions():
    results = load_results(ROOT / "projects/rvdr/results/ablation.json")
    results["rows"][0]["terms"] |= {"classes a box": "one", "score floor": 0.001}
    results["rows"][1]["terms"] |= {"classes a box": "several", "score floor": 0.05}
    note = build_footnotes(results).notes[-1]
    assert "post-processing is multi-label, not single-label" in note
    assert "score threshold is 0.05, not 0.001" in note


def test_load_results_names_key_with_wrong_type():
    results = load_results(ROOT / "projects/rvdr/results/ablation.json")
    results["rows"][1]["runs"][0]["params"] = "3M"
    with pytest.raises(UserError, match=r"results\.json.*rows\[1\]\.runs\[0\]\.params"):
        load_results(write_text_file("results.json", json.dumps(results)))
