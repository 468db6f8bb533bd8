"""One small study, killed and resumed, and its outputs."""

import csv
import json
import pickle
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import yaml
from bs4 import BeautifulSoup

from tests.dataset_builders import build_voc, get_stems_by_split, make_soil_image, write_files
from tests.support import load_history, make_edited_copy, write_text_file
from weedet_mm.cli import main
from weedet_mm.data.image_cache import ImageCache
from weedet_mm.engine import train
from weedet_mm.errors import UserError
from weedet_mm.study.analysis.protocol import format_starting_weights
from weedet_mm.study.definition.experiments import resolve_experiments
from weedet_mm.study.definition.study_file import load_study
from weedet_mm.study.directory import open_study_directory
from weedet_mm.study.execution.runs import load_earlier_runs, plan_runs, reconcile_directories
from weedet_mm.study.job import estimate_study
from weedet_mm.study.report.footnotes import build_footnotes
from weedet_mm.study.report.table_formats import format_latex, format_markdown
from weedet_mm.study.report.tables import Tables

NAMES = ["=1+1", "<script>alert(1)</script>", r"_50% $\input{x}$ | [a]"]
NANO = "weedet_mm::yolov8/yolov8n.py"
BROKEN = dict(name="broken", config=NANO, overrides={"model.neck.type": "Absent"})
DIVERGING = dict(name="diverging", config=NANO, overrides={"optim_wrapper.optimizer.lr": 1e30})


def rename_classes(coco):
    for category, name in zip(coco["categories"], NAMES, strict=True):
        category["name"] = name


def write_study(path, **settings):
    return write_text_file(
        path, yaml.safe_dump(dict(size=64, epochs=1, batch=4, seeds=1) | settings)
    )


@pytest.fixture(scope="module")
def study(tmp_path_factory, field):
    root = tmp_path_factory.mktemp("study")
    data, output_directory = (
        make_edited_copy(field, rename_classes, name=root / "data"),
        root / "out",
    )
    write_text_file(root / "tags.csv", "photo,light\ntest_*2.*,poor\ntest_*1.*,good")
    models = [NANO, BROKEN, DIVERGING, "weedet_mm::rvdr/rvdr.py"]
    models.append(dict(name="same", config="weedet_mm::rvdr/baseline.py"))
    path = write_study(
        root / "study.yaml", data="data", epochs=8, seeds=2, tags="tags.csv", models=models,
        roles={NAMES[0]: "crop", NAMES[1]: "weed"},
    )  # fmt: skip
    command = [
        sys.executable,
        "-m",
        "weedet_mm",
        "study",
        path,
        "--out",
        output_directory,
        "--workers",
        "2",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as first:
        while not (output_directory / "runs/rvdr/seed0/history.csv").exists():
            assert first.poll() is None
            time.sleep(0.05)
        workers = psutil.Process(first.pid).children()
        first.kill()
    remaining_workers = psutil.wait_procs(workers, timeout=30)[1]
    second = subprocess.run(command, capture_output=True, text=True)
    results = json.loads((output_directory / "results.json").read_text())
    return SimpleNamespace(**locals())


def test_study_resumes_after_kill_and_continues_past_failed_runs(study):
    assert [
        worker for worker in study.remaining_workers if worker.status() != psutil.STATUS_ZOMBIE
    ] == []
    assert "rvdr, seed 0: resuming after epoch" in study.second.stdout
    assert study.second.returncode == 1
    assert study.second.stderr.startswith("error: Runs of broken, diverging failed.")
    causes = {failure["name"]: failure["cause"] for failure in study.results["failures"]}
    assert "Absent" in causes["broken"]
    assert "not finite" in causes["diverging"]
    rows = load_history(study.output_directory / "runs/rvdr/seed0")
    assert [row["epoch"] for row in rows] == list(range(1, 9))
    assert rows[-1]["val_loss"] == pytest.approx(
        sum(rows[-1][f"val_loss_{part}"] for part in ("cls", "bbox", "dfl"))
    )
    assert not (study.output_directory / ".cache").exists()


def test_the_tables_hold_the_runs_own_load_map50(study):
    def load_map50(name):
        paths = sorted(study.output_directory.glob(f"runs/{name}/seed*/metrics.json"))
        return [100 * json.loads(path.read_text())["mAP50"] for path in paths]

    def load_table(name):
        with (study.output_directory / f"tables/{name}.csv").open(encoding="utf-8") as file:
            return list(csv.DictReader(file))

    nano, rvdr, same = load_table("accuracy")
    assert min(load_map50("yolov8n")) > 0
    assert float(nano["mAP50"]) == pytest.approx(np.mean(load_map50("yolov8n")), abs=0.002)
    assert float(rvdr["mAP50 sd"]) == pytest.approx(np.std(load_map50("rvdr"), ddof=1), abs=0.002)
    assert same["mAP50"] == nano["mAP50"]
    assert not (study.output_directory / "runs/same").exists()
    rvdr, same = (row for row in load_table("differences") if row["Score"] == "mAP50")
    difference = np.mean(load_map50("rvdr")) - np.mean(load_map50("yolov8n"))
    assert float(rvdr["Change low"]) < float(rvdr["Change"]) == pytest.approx(difference, abs=0.002)
    assert (float(same["Change"]), same["Verdict"]) == (0, "within noise")
    assert {row["Class"] for row in load_table("per_class")} == {"'=1+1", *NAMES[1:]}
    assert {(row["Tag"], row["Photos"]) for row in load_table("by_tag")} == {
        ("light: good", "1"),
        ("light: poor", "1"),
    }


def test_report_is_self_contained_and_escapes_names(study):
    page = BeautifulSoup((study.output_directory / "report.html").read_text("utf-8"), "html.parser")
    assert not page.select("script, link")
    assert len(page.select("table")) == len([*study.output_directory.glob("tables/*.csv")])
    assert set(NAMES) <= {cell.text for cell in page.select("td")}
    assert "not finite" in page.select_one(".failed").text
    assert all(image["src"].startswith("data:image/") for image in page.select("img"))
    for suffix in ("png", "pdf"):
        assert (
            len(page.select("img"))
            == len([*study.output_directory.glob(f"figures/*.{suffix}")])
            == 14
        )
    (table,) = (
        t for t in Tables(study.results, build_footnotes(study.results)) if t.name == "per_class"
    )
    assert r"\_50\% \$\textbackslash{}input\{x\}\$ \textbar{} {[}a{]} &" in format_latex(table)
    assert r"| \<script\>alert(1)\</script\> |" in format_markdown(table)


def test_every_table_marks_different_conditions_and_pretraining(study):
    results = json.loads(json.dumps(study.results))
    for row in results["rows"]:
        for run in row["runs"]:
            run["history"]["mAP50_95"] = [0.5] * 8
    results["rows"][1]["terms"]["size"] = 96
    results["rows"][1]["started_from"] = "timm/resnet18.a1_in1k"
    tables = list(Tables(results, build_footnotes(results)))
    assert len(tables) == 9
    for table in tables:
        assert "rvdr † [1]" in {row["Model"].text for row in table.rows}
        assert "[1] size is 96, not 64" in table.notes[-1]
        assert "rvdr from timm/resnet18.a1_in1k" in table.notes[-2]


@pytest.mark.parametrize(
    ("curves", "label"),
    [
        ([[0.1, 0.3, 0.44, 0.4]], "a"),
        ([[0.1, 0.3, 0.46, 0.4]], "a ‡"),
        ([[0.1, 0.3, 0.46, 0.4], [0.1, 0.3, 0.3, 0.3]], "a"),
        ([[None, None, None, 0.4]], "a"),
        ([[0, 0]], "a ‡"),
    ],
)
def test_footnotes_mark_undertrained_experiment(curves, label):
    runs = [dict(history=dict(mAP50_95=curve)) for curve in curves]
    row = dict(name="a", terms={}, started_from=None, runs=runs)
    footnotes = build_footnotes(dict(rows=[row], reference="a"))
    assert footnotes.labels == dict(a=label)
    assert ("Undertrained" in footnotes.notes[-1]) == ("‡" in label)


def test_accuracy_table_reports_leaks_per_experiment(study):
    results = json.loads(json.dumps(study.results))
    assert [row["leaked_photos"] for row in results["rows"]] == [0, 0, 0]
    results["rows"][1]["leaked_photos"] = 2
    accuracy = next(iter(Tables(results, build_footnotes(results))))
    assert "(2 for rvdr)" in " ".join(accuracy.notes)


def test_report_command_rebuilds_tables_from_results(study):
    assert main(["report", str(study.output_directory / "results.json"), "--out", "again"]) == 0
    for path in (study.output_directory / "tables").iterdir():
        assert Path("again/tables", path.name).read_bytes() == path.read_bytes()
    assert (
        main(
            ["report", str(study.output_directory / "runs/rvdr/seed0/metrics.json"), "--out", "no"]
        )
        == 1
    )


def test_estimate_study_counts_remaining_runs_and_writes_nothing(study):
    path = write_study("left.yaml", **yaml.safe_load(study.path.read_text()) | dict(models=[NANO]))
    flags = dict(data=str(study.data), tags=str(study.root / "tags.csv"))
    assert estimate_study(path, study.output_directory, flags) == 0
    assert estimate_study(path, "new", flags) > 0
    assert not Path("new").exists()


def reconcile_first_run(path):
    study, output_directory = load_study(path), Path("out").resolve()
    with open_study_directory(output_directory) as cache_directory:
        (runs,) = plan_runs(
            study, resolve_experiments(study, cache_directory)[0], output_directory
        ).values()
        reconcile_directories(runs, output_directory)
    return runs[0]


def mark_finished(run):
    run.results_directory.mkdir(exist_ok=True)
    for path in (run.directory / "best.pth", run.results_directory / "metrics.json"):
        path.write_text("")


def flip_byte(path):
    content = bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content)


def test_run_is_reused_only_if_inputs_are_unchanged(field):
    data = Path(shutil.copytree(field, "data"))
    write_text_file("helper.py", "WIDTH = 1")
    write_text_file("study_plugin.py", "import helper")
    write_text_file(
        "custom.py", f"_base_ = '{NANO}'\ncustom_imports = dict(imports=['study_plugin'])"
    )
    settings = dict(data="data", models=["custom.py"])
    mark_finished(reconcile_first_run(write_study("s.yaml", **settings)))
    renamed = dict(settings, models=[dict(config="custom.py", name="other")], cache_gb=1)
    assert reconcile_first_run(write_study("s.yaml", **renamed)).is_finished
    assert not reconcile_first_run(write_study("s.yaml", **dict(renamed, epochs=2))).is_finished
    assert len([*Path("out/outdated").glob("*/best.pth")]) == 1
    path = write_study("s.yaml", **settings)
    assert reconcile_first_run(path).is_finished

    flip_byte(next(data.glob("images/test_*")))
    run = reconcile_first_run(path)
    assert not run.is_finished
    assert (run.directory / "best.pth").exists()
    for change in (
        lambda: flip_byte(next(data.glob("images/train_*"))),
        lambda: write_text_file("helper.py", ""),
    ):
        mark_finished(run)
        change()
        run = reconcile_first_run(path)
        assert not (run.directory / "best.pth").exists()


def reconcile_all_runs(path):
    study, output_directory = load_study(path), Path("out").resolve()
    with open_study_directory(output_directory) as cache_directory:
        experiments = resolve_experiments(
            study, cache_directory, load_earlier_runs(output_directory)
        )[0]
        runs = [
            run for row in plan_runs(study, experiments, output_directory).values() for run in row
        ]
        reconcile_directories(list(dict.fromkeys(runs)), output_directory)
    return runs


def test_plan_runs_separates_experiments_by_test_data_and_roles(field):
    other_test = make_edited_copy(field, lambda coco: coco["annotations"].pop(), ["test"])
    differences = [{}, dict(data=str(other_test)), dict(roles=dict(grassy_weed="weed")), {}]
    models = [dict(row, name=f"row{i}", config=NANO) for i, row in enumerate(differences)]
    path = write_study("s.yaml", data=str(field), models=models)
    runs = reconcile_all_runs(path)
    assert [run.directory.parent.name for run in runs] == ["row0", "row1", "row2", "row0"]
    for run in runs[:2]:
        mark_finished(run)
    assert [run.is_finished for run in reconcile_all_runs(path)] == [True, True, False, True]


def test_study_keeps_held_out_images_when_dataset_grows():
    def add_images(numbers):
        write_files(
            {f"{n}.jpg": make_soil_image(n) for n in numbers}
            | {f"{n}.xml": build_voc() for n in numbers}
        )

    add_images(range(20))
    path = write_study("s.yaml", data="set", models=[NANO])
    (first,) = reconcile_all_runs(path)
    train(NANO, first.experiment.overrides | dict(work_dir=str(first.directory)))
    add_images(range(20, 40))
    (second,) = reconcile_all_runs(path)
    before, after = (get_stems_by_split(run.experiment.data.annotations) for run in (first, second))
    assert (after["val"], after["test"], len(after["train"])) == (before["val"], before["test"], 36)


def test_unreadable_config_fails_only_its_experiment(field):
    write_text_file("unreadable.py", f"_base_ = '{NANO}'\nclasses = open('.').read().split()")
    study = load_study(write_study("s.yaml", data=str(field), models=["unreadable.py", NANO]))
    experiments, failures = resolve_experiments(study, Path("cache"))
    assert [experiment.definition.name for experiment in experiments] == ["yolov8n"]
    assert failures == {"unreadable": ".: Is a directory."}


def test_open_study_directory_rejects_locked_directory_and_foreign_files():
    with (
        open_study_directory(Path("out")),
        pytest.raises(UserError, match="Another weedet_mm command"),
    ):
        open_study_directory(Path("out")).__enter__()
    Path("paper/figures").mkdir(parents=True)
    with pytest.raises(UserError, match="figures was not created by a study"):
        open_study_directory(Path("paper")).__enter__()


def test_workers_share_one_cache_without_decoding(field):
    data = Path(shutil.copytree(field, "data"))
    study = load_study(write_study("s.yaml", data="data", models=[NANO]))
    study = replace(study, experiments=study.experiments * 2)
    (first, second), _ = resolve_experiments(study, Path("cache"))
    assert first.data is second.data
    image = first.data.annotations.images[-1]
    expected = ImageCache(64, 0).get(image.path, image.size)
    shutil.rmtree(data)
    pickled = pickle.dumps(first.data.cache)
    assert len(pickled) < expected.nbytes
    np.testing.assert_array_equal(pickle.loads(pickled).get(image.path, image.size), expected)


def test_pretrained_applies_only_to_models_with_imagenet_weights(field):
    retinanet = "weedet_mm::comparison/retinanet.py"
    path = write_study("study.yaml", data=str(field), models=[NANO, retinanet])
    Path("cache").mkdir()
    default, pretrained = (
        resolve_experiments(load_study(Path(path), flags), Path("cache"))[0]
        for flags in ({}, dict(pretrained=True))
    )
    assert [format_starting_weights(experiment) for experiment in pretrained] == [
        None,
        "timm/resnet18.a1_in1k",
    ]
    assert pretrained[0].training == default[0].training  # so its finished runs still count
