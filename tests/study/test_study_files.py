"""Loading study files and tag files, and packing runs onto devices."""

from pathlib import Path

import pytest

from tests.dataset_builders import build_yolo_files, write_files
from tests.support import ROOT, write_text_file
from weedet_mm.data.loading.loader import load_dataset
from weedet_mm.engine import load_config
from weedet_mm.errors import UserError
from weedet_mm.study.definition.study_file import load_study
from weedet_mm.study.definition.tags import load_tags
from weedet_mm.study.execution.resources import ComputeResources

RVDR, NANO = "weedet_mm::rvdr/rvdr.py", "weedet_mm::yolov8/yolov8n.py"


def load_study_text(text, **flags):
    return load_study(write_text_file("study.yaml", text), flags)


def test_load_study_expands_grid_and_adds_unlisted_baseline():
    study = load_study_text(f"""
epochs: '5'
baseline: {NANO}
models: [{{config: "{RVDR}", epochs: 7}}]
grid:
  model.bbox_head.loss_bbox.ratio: [1, 1.25]
  optim_wrapper.optimizer.lr: 1e-3
""")
    names = ["yolov8n", "rvdr ratio=1 lr=0.001", "rvdr ratio=1.25 lr=0.001"]
    assert ([row.name for row in study.experiments], study.baseline) == (names, "yolov8n")
    assert study.experiments[0].overrides == dict(epochs=5)
    assert list(study.experiments[2].overrides.values()) == [7, 1.25, 0.001]


@pytest.mark.parametrize(
    ("text", "seeds"), [("2", [0, 1]), ("[2]", [2]), ("0, 5", [0, 5]), ("[1, 1, 3]", [1, 3])]
)
def test_load_study_parses_seed_count_or_list(text, seeds):
    assert load_study_text(f"Seeds: {text}\nmodels: {RVDR}").experiments[0].seeds == seeds


def test_load_study_prefers_per_model_seeds():
    study = load_study_text(f"models: [{{config: '{RVDR}', seeds: [4]}}, '{NANO}']", seeds=2)
    assert [(row.seeds, row.overrides) for row in study.experiments] == [([4], {}), ([0, 1], {})]


def test_load_study_resolves_relative_paths_and_prefers_flags():
    Path("paper/images").mkdir(parents=True)
    write_text_file("paper/custom.py", f"_base_ = '{RVDR}'")
    path = write_text_file("paper/study.yaml", "data: images\nsize: 320\nmodels: ['.\\custom.py']")
    (row,) = load_study(path, dict(size=64, data=None)).experiments
    assert (row.config, row.overrides) == (
        Path("paper/custom.py").resolve(),
        dict(data=str(Path("paper/images")), size=64),
    )


def test_load_study_prefixes_duplicate_config_names_with_directory():
    study = load_study_text("models: [weedet_mm::rvdr/baseline.py, weedet_mm::mbm/baseline.py]")
    assert [row.name for row in study.experiments] == ["rvdr/baseline", "mbm/baseline"]


ALIAS_BOMB = "a0: &a0 [1, 1]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a study file"),
        ("epochs: 3", "lists no `models`"),
        (f"models: [{RVDR}]\nepoch: 3", "Did you mean epochs"),
        (f"models: [{RVDR}]\nmodels: [{NANO}]", "`models` is repeated"),
        (f"models: [{RVDR}, {RVDR}]", "2 rows are called 'rvdr'"),
        (f"models: [{RVDR}]\nseeds: 0", "seeds is 0"),
        (f"models: [{RVDR}]\nseeds: 99999999999", "the limit is 2,000"),
        (f"models: [{RVDR}]\nbaseline: other", "neither a config nor one of: rvdr"),
        (f"models: [{RVDR}]\ngrid: {{seed: [1, 2]}}", "cannot set seed"),
        (f"models: [{RVDR}]\ngrid: [1, 2]", "takes lines of"),
        ("models: [absent.py]", "absent.py: no such config"),
        ("models:\n\t- a.py", "line 2"),
        ("models: !!python/object/apply:os.getcwd []", "cannot be read"),
        (ALIAS_BOMB, "limit of 100,000 values"),
        ("[" * 5000, "cannot be read"),
    ],
    ids=lambda value: value[-20:],
)
def test_load_study_names_file_and_error(text, message):
    with pytest.raises(UserError, match=f"(?s)study.yaml.*{message}"):
        load_study_text(text)


def test_project_studies_match_the_papers_tables():
    row_counts = {}
    for path in ROOT.glob("projects/*/*.yaml"):
        study = load_study(path)
        row_counts[f"{path.parent.name}/{path.stem}"] = len(study.experiments)
    assert row_counts == {
        **{"rvdr/ablation": 6, "rvdr/ratio": 9, "rvdr/comparison": 11},
        **{"mbm/ablation": 8, "mbm/sizes": 5, "mbm/comparison": 7},
    }
    sweep = load_study(ROOT / "projects/rvdr/ratio.yaml").experiments
    ratios = [
        load_config(row.config, row.overrides).model.bbox_head.loss_bbox.ratio for row in sweep
    ]
    assert ratios == [0.71, 0.81, 0.91, 1, 1.15, 1.17, 1.25, 1.27, 1.35]


@pytest.mark.parametrize(
    "text",
    [
        "light,photo\npoor,{a}\ngood,{b}",
        "photo,light\n{a},poor\n{b},good\n",
        "My tags\r\n\r\nphoto;light\r\n{a}; poor\r\n;\r\n{b};good",
        "\ufeffphoto\tlight\n{stem}\tpoor\nC:\\photos\\{b}\tgood\n{a}\tPOOR\ngone.jpg\tgood",
    ],
)
def test_read_tags_detects_delimiter_header_and_image_column(field, text):
    dataset = load_dataset(field)
    a, b = (image.path for image in dataset.split("test")[:2])
    path = Path("tags.csv")
    path.write_bytes(text.format(a=a.name, b=b.name, stem=a.stem.upper()).encode())
    assert load_tags(path, dataset) == {"light: good": {b}, "light: poor": {a}}


def test_read_tags_expands_patterns_and_rejects_file_without_matches(field):
    dataset = load_dataset(field)
    tags = load_tags(write_text_file("tags.csv", "val_*,near,wet"), dataset)
    val = {image.path for image in dataset.split("val")}
    assert tags == dict(near=val, wet=val)
    with pytest.raises(UserError, match="tags no image"):
        load_tags(write_text_file("tags.csv", "photo,light\nother.jpg,poor"), dataset)


@pytest.mark.parametrize(
    "first_rows",
    [
        "photo,light\nIMG_9999,poor",
        "Bild,light\nIMG_9999,dusk",
        "Exported,today\nimage,light\nnorth,dusk",
        "Bild,light\nnorth,good",
    ],
)
def test_read_tags_keeps_header_when_first_image_is_absent(first_rows, caplog):
    dataset = load_dataset(write_files(build_yolo_files("images", "IMG_1", "IMG_2")))
    first, second = (image.path for image in dataset.images)
    tags = load_tags(write_text_file("tags.csv", f"{first_rows}\nIMG_1,good\nIMG_2,poor"), dataset)
    assert tags == {"light: good": {first}, "light: poor": {second}}
    absent_name = first_rows.splitlines()[-1].split(",")[0]
    assert f"1 rows name no image, such as {absent_name!r}" in caplog.text


def test_read_tags_merges_spellings_of_one_tag():
    dataset = load_dataset(write_files(build_yolo_files("images", *"abc")))
    tags = load_tags(write_text_file("tags.csv", "a,wet\nb,Wet.\nc,\uff57et"), dataset)
    assert tags == dict(wet={image.path for image in dataset.images})


def test_read_tags_takes_no_header_from_absent_image():
    dataset = load_dataset(write_files(build_yolo_files("images", "IMG_1")))
    assert list(load_tags(write_text_file("tags.csv", "IMG_9,dusk\nIMG_1,good"), dataset)) == [
        "good"
    ]
    with pytest.raises(UserError, match="the header may be"):
        load_tags(write_text_file("tags.csv", "Bild,light\nnorth,dusk\nIMG_1,good"), dataset)


def test_read_tags_never_tags_image_of_same_name_in_other_directory():
    files = build_yolo_files("images/plot1", "a") | build_yolo_files("images/plot2", "a", "b")
    dataset = load_dataset(write_files(files))
    tags = load_tags(
        write_text_file("tags.csv", "plot1/b.jpg,wet\nD:\\old\\plot1\\a.jpg,dry"), dataset
    )
    assert tags == dict(dry={dataset.images[0].path})
    with pytest.raises(UserError, match="matches both"):
        load_tags(write_text_file("tags.csv", "a.jpg,wet"), dataset)


def test_study_files_in_legacy_encoding_are_rejected_unless_it_is_named():
    dataset = load_dataset(write_files(build_yolo_files("images", "a")))
    Path("tags.csv").write_bytes("a,дождь".encode("cp1251"))
    with pytest.raises(UserError, match=r"tags\.csv.*not valid UTF-8"):
        load_tags(Path("tags.csv"), dataset)
    assert list(load_tags(Path("tags.csv"), dataset, "cp1251")) == ["дождь"]
    Path("study.yaml").write_bytes(f"models: {RVDR}\ntitle: blé".encode("cp1252"))
    with pytest.raises(UserError, match=r"study\.yaml:2 is not valid UTF-8"):
        load_study(Path("study.yaml"))


def test_compute_resources_pack_runs_by_memory():
    gpus = ComputeResources({"cuda:0": 10, "cuda:1": 10}, core_count=16, max_workers=16)
    assert (gpus.count_concurrent_runs([3] * 20), gpus.count_threads_per_run([3] * 20)) == (6, 2)
    assert gpus.find_device(3, [("cuda:0", 3)]) == "cuda:1"
    assert gpus.count_concurrent_runs([50] * 3) == 2
    cpu = ComputeResources(dict(cpu=100), core_count=8, max_workers=8)
    assert cpu.count_concurrent_runs([1] * 20) == 8
    assert (cpu.count_threads_per_run([1] * 20), cpu.count_threads_per_run([1, 1])) == (1, 4)
