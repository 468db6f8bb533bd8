import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.dataset_builders import make_soil_image
from tests.scanned_images import get_leak_stems, make_scanned_images
from weedet_mm.data.loading import image_scan
from weedet_mm.data.loading.saved_scans import SCANS_FILE_NAME, load_scans, save_scans
from weedet_mm.engine import evaluate


@pytest.fixture
def decoded_names(monkeypatch):
    names, decode = [], image_scan.decode_image
    monkeypatch.setattr(
        image_scan, "decode_image", lambda path: names.append(path.name) or decode(path)
    )
    return names


def test_evaluate_scans_only_changed_images_and_gives_the_same_metrics(field, run, decoded_names):
    data = Path(shutil.copytree(field, "data"))
    with Image.open(data / "images/train_0003.jpg") as image:
        image.transpose(Image.Transpose.ROTATE_90).save(data / "images/test_0002.jpg", quality=95)
    with_scans = evaluate(run / "config.py", run, dict(data=data), work_dir="with")
    assert decoded_names == ["test_0002.jpg"]
    assert with_scans["protocol"]["leaked_photos"] == ["test_0002.jpg"]

    checkpoint = shutil.copy(run / "best.pth", ".")
    without_scans = evaluate(run / "config.py", checkpoint, dict(data=data), work_dir="without")
    assert "train_0001.jpg" in decoded_names
    for key in ("per_class", "clean", "spraying"):
        assert without_scans[key] == with_scans[key]


@pytest.mark.parametrize(
    ("tag", "orientation", "size"), [(6, 6, (30, 40)), (0, 1, (40, 30)), (300, 1, (40, 30))]
)
def test_save_scans_round_trips_a_scan(tag, orientation, size):
    exif, path = Image.Exif(), Path("image.jpg")
    exif[ExifTags.Base.Orientation] = tag
    noise = np.random.default_rng(0).integers(0, 255, (30, 40, 3), np.uint8)
    Image.fromarray(noise).save(path, exif=exif)
    scan = image_scan.scan_images([path], None, [], {})[path]
    save_scans([scan], Path())
    loaded = load_scans(Path())[scan.digest]
    assert (loaded.size, loaded.orientation) == (size, orientation)
    assert np.array_equal(loaded.fingerprint.thumbnail, scan.fingerprint.thumbnail)
    assert np.array_equal(loaded.fingerprint.rings, scan.fingerprint.rings)
    assert np.array_equal(loaded.fingerprint.keypoints, scan.fingerprint.keypoints)


def save_version_1_scans(scans):
    """Write the file as 0.3.0 did."""
    fields = [("digest", "S64"), ("size", "<i4", 2), ("orientation", "i1")]
    fields += [("thumbnail", "i1", (64, 64)), ("rings", "i1", (16, 64))]
    rows = [
        (scan.digest, scan.size, 1, scan.fingerprint.thumbnail, scan.fingerprint.rings)
        for scan in scans
    ]
    np.save("scans_v1.npy", np.array(rows, fields))


def test_load_scans_restores_content_box_and_empty_keypoints():
    padded = np.pad(make_soil_image(0), ((50, 50), (0, 0), (0, 0)))
    images = make_scanned_images({"padded.png": padded, "uniform.png": np.zeros_like(padded)})
    save_scans([image.scan for image in images], Path())
    first, second = (scan.fingerprint for scan in load_scans(Path()).values())
    assert first.content_box == (0, 0.25, 1, 0.75)
    assert len(second.keypoints) == 0


def test_version_1_scans_load_without_keypoints_and_still_reveal_leaks():
    seen = make_scanned_images({f"{index}x.jpg": make_soil_image(index) for index in range(4)})
    save_version_1_scans(image.scan for image in seen)
    save_scans(load_scans(Path()).values(), Path())
    Path("scans_v1.npy").unlink()
    scans = load_scans(Path())
    assert [scan.fingerprint.keypoints for scan in scans.values()] == [None] * 4
    seen = [replace(image, scan=scans[image.scan.digest]) for image in seen]
    stretched = cv2.resize(make_soil_image(1), (160, 160))
    held_out = make_scanned_images(
        {"a.jpg": make_soil_image(0)[::-1], "b.jpg": stretched, "c.jpg": make_soil_image(9)}
    )
    assert get_leak_stems(held_out, seen) == {"a": "0x", "b": "1x"}


def test_scan_images_decodes_again_only_where_cached_scan_lacks_keypoints(decoded_names):
    old, new = make_scanned_images({"old.jpg": make_soil_image(0), "new.jpg": make_soil_image(1)})
    save_version_1_scans([old.scan, new.scan])
    save_scans([new.scan], Path())
    decoded_names.clear()
    scans = image_scan.scan_images([old.path, new.path], None, [], load_scans(Path()))
    assert decoded_names == ["old.jpg"]
    assert np.array_equal(scans[old.path].fingerprint.keypoints, old.scan.fingerprint.keypoints)


def test_scan_images_rejects_a_non_image_before_hashing_it(monkeypatch):
    hashed_paths, issues, path = [], [], Path("map.tif")
    monkeypatch.setattr(image_scan, "compute_file_digest", hashed_paths.append)
    path.write_bytes(bytes(100))
    assert image_scan.scan_images([path], None, issues, {}) == {}
    assert ([issue.kind for issue in issues], hashed_paths) == (["unreadable_photo"], [])


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[:-1],
        lambda content: content[:40],
        lambda content: content.replace(b"(64, 64)", b"(32, 32)", 1),
        lambda content: content.replace(b"(64, 64)", b"(64, 64(", 1),
        lambda content: content.replace(b"'|S64'", b"'|O'  ", 1),
    ],
)
def test_load_scans_returns_nothing_for_a_corrupt_file(run, corrupt):
    assert len(load_scans(run)) == 24
    Path(SCANS_FILE_NAME).write_bytes(corrupt((run / SCANS_FILE_NAME).read_bytes()))
    assert load_scans(Path()) == {}
