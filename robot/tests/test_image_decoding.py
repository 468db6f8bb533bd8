import io
from pathlib import Path

import cv2
import numpy as np
import pytest
from media_builders import build_field_image, write_heic, write_tiff, zero_bytes
from PIL import ExifTags, Image, ImageOps

from weedet_mm.runtime.images import ImageDecodeError, decode_image, load_image

BGR = build_field_image()
RGB = BGR[..., ::-1]
GREY = BGR[..., 1:2]


def load_bgr(path):
    return load_image(Path(path))[0]


def build_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def encode_jpeg(**options):
    buffer = io.BytesIO()
    Image.fromarray(build_field_image(256, 256)).save(buffer, "JPEG", quality=95, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    "name, mode", [("a.jpg", "RGB"), ("a.jpg", "L"), ("a.jpg", "CMYK"), ("a.png", "RGBA")]
)
def test_decode_matches_pillow_on_8_bit_images(name, mode, orientation):
    Image.fromarray(RGB).convert(mode).save(name, exif=build_exif(orientation))
    expected = ImageOps.exif_transpose(Image.open(name)).convert("RGB")
    decoded = decode_image(Path(name))
    assert (decoded.size, decoded.orientation) == (expected.size, orientation)
    np.testing.assert_array_equal(decoded.content, expected)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_decode_matches_pillow_at_reduced_scale(mode):
    Image.fromarray(RGB).resize((2601, 333)).convert(mode).save("a.jpg")
    expected = Image.open("a.jpg")
    expected.draft("RGB", (640, 82))
    assert expected.size == (651, 84)
    np.testing.assert_array_equal(decode_image(Path("a.jpg")).content, expected.convert("RGB"))


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
@pytest.mark.parametrize("gain", [1, 4, 16, 64, 257])
@pytest.mark.parametrize("reference", [BGR, GREY], ids=["colour", "grey"])
def test_decode_scales_8_to_16_bit_samples_in_a_16_bit_file(name, gain, reference):
    cv2.imwrite(name, reference.astype(np.uint16) * gain)
    np.testing.assert_array_equal(load_bgr(name), np.broadcast_to(reference, BGR.shape))


@pytest.mark.parametrize(
    "samples, photometric, expected",
    [
        (GREY.astype(np.float32) / 255, 1, GREY),
        (RGB.astype(np.float32) / 255, 2, BGR),
        (RGB.astype(np.float32), 2, BGR),
        (GREY.astype(np.int16) * 128, 1, GREY),
    ],
)
def test_decode_scales_float_and_signed_samples(samples, photometric, expected):
    image = load_bgr(write_tiff("a.tif", samples, photometric))
    np.testing.assert_array_equal(image, np.broadcast_to(expected, BGR.shape))


@pytest.mark.parametrize("missing_value, gain", [(np.uint16(65535), 16), (np.float32("nan"), 1)])
def test_decode_ignores_missing_data_and_hot_pixels(missing_value, gain):
    samples = RGB.astype(missing_value.dtype) * gain
    samples[:10], samples[10, 0] = missing_value, 60000
    np.testing.assert_array_equal(load_bgr(write_tiff("a.tif", samples))[11:], BGR[11:])


def test_decode_rotates_a_high_bit_depth_tiff_once():
    decoded = decode_image(write_tiff("a.tif", RGB.astype(np.uint16) * 16, orientation=6))
    assert (decoded.size, decoded.orientation) == ((96, 128), 6)
    np.testing.assert_array_equal(decoded.content, np.rot90(RGB, -1))


@pytest.mark.parametrize(
    "samples, options, message",
    [
        (GREY.repeat(5, 2), dict(photometric=1, extra_samples=[0] * 4), "5 bands.*gdal_translate"),
        (GREY.repeat(8, 2).astype(np.uint16), dict(photometric=1), "8 bands.*gdal_translate"),
        (GREY.repeat(4, 2), dict(extra_samples=[0], is_planar=True), "4 bands"),
        (RGB.astype(np.uint16), dict(is_planar=True), "uint16 bands are stored as separate planes"),
        (RGB.astype(np.float32) * 1e6, {}, "float32 samples reach"),
    ],
)
def test_decode_rejects_a_tiff_that_it_would_misread(samples, options, message):
    with pytest.raises(ImageDecodeError, match=message):
        decode_image(write_tiff("a.tif", samples, **options))


@pytest.mark.parametrize(
    "name, message", [("a.tif", "5 pages"), ("a.png", "5 frames"), ("a.webp", "5 frames")]
)
def test_decode_rejects_several_pages_or_frames(name, message):
    first, *others = (Image.fromarray(GREY[..., 0] // divisor) for divisor in range(1, 6))
    first.save(name, save_all=True, append_images=others)
    with pytest.raises(ImageDecodeError, match=message):
        decode_image(Path(name))


@pytest.mark.parametrize("name", ["a.tif", "a.mpo"])
def test_decode_ignores_overviews_and_mpo_previews(name):
    overview = Image.fromarray(RGB).reduce(2)
    overview.encoderinfo = dict(tiffinfo={ExifTags.Base.NewSubfileType: 1})
    Image.fromarray(RGB).save(name, save_all=True, append_images=[overview])
    assert Image.open(name).n_frames == 2
    np.testing.assert_array_equal(decode_image(Path(name)).content, Image.open(name))


@pytest.mark.parametrize(
    "start, stop",
    [(-12000, None), (-12000, -2), (-12000, -8000)],
    ids=["tail", "tail_before_eoi", "middle"],
)
@pytest.mark.parametrize("options", [{}, dict(restart_marker_rows=1)], ids=["plain", "restarts"])
def test_decode_rejects_a_zero_filled_jpeg(start, stop, options):
    path = Path("a.jpg")
    path.write_bytes(encode_jpeg(**options))
    zero_bytes(path, start, stop)
    with pytest.raises(ImageDecodeError, match="corrupt or truncated"):
        decode_image(path)


def test_decode_rejects_a_zeroed_sector_at_any_offset():
    path = Path("a.jpg")
    Image.fromarray(build_field_image(256, 256)).save(path)
    data = path.read_bytes()
    for start in range(1024, len(data) - 1024, 64):
        path.write_bytes(data[:start] + bytes(512) + data[start + 512 :])
        with pytest.raises(ImageDecodeError, match="corrupt or truncated"):
            decode_image(path)


@pytest.mark.parametrize("option", ["optimize", "progressive"])
def test_decode_reads_a_flat_jpeg_whose_data_is_zeros(option):
    Image.new("RGB", (640, 640)).save("a.jpg", **{option: True})
    assert bytes(512) in Path("a.jpg").read_bytes()
    assert not load_bgr("a.jpg").any()


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
def test_decode_rejects_a_truncated_jpeg(ending):
    Path("a.jpg").write_bytes(encode_jpeg()[:-100] + ending)
    with pytest.raises(ImageDecodeError, match="corrupt or truncated"):
        decode_image(Path("a.jpg"))


@pytest.mark.parametrize(
    "ending",
    [
        b"",
        bytes(999),
        b"\x55" * 20 + b"\xff\xd9",
        bytes(999) + b"\xff\xd9",
        b"\xff\xd9" + bytes(999),
    ],
    ids=["no_eoi", "padding_and_no_eoi", "webcam_padding", "zero_padding", "trailer"],
)
def test_decode_reads_a_complete_jpeg_with_an_unusual_ending(ending):
    data = encode_jpeg()
    Path("a.jpg").write_bytes(data[:-2] + ending)
    np.testing.assert_array_equal(decode_image(Path("a.jpg")).content, Image.open(io.BytesIO(data)))


@pytest.mark.parametrize("name", ["a.heic", "a.avif", "heic_named_as.jpg"])
def test_decode_rotates_a_phone_image_once(name):
    if name.endswith("avif"):
        Image.fromarray(RGB).save(name, quality=100, speed=10, exif=build_exif(6))
    else:
        write_heic(name, BGR, build_exif(6))
    image, size = load_image(Path(name))
    assert size == (96, 128)
    assert np.abs(image.astype(int) - np.rot90(BGR, -1))[..., 1].mean() < 5


@pytest.mark.parametrize("name", ["a.heic", "a.avif", "a.tif", "a.png"])
@pytest.mark.parametrize("fraction", [0.002, 0.5])
def test_decode_names_a_truncated_file(name, fraction):
    path = Path(name)
    if name == "a.heic":
        write_heic(name, BGR, build_exif(6))
    elif name == "a.avif":
        Image.fromarray(RGB).save(name, speed=10)
    else:
        cv2.imwrite(name, BGR.astype(np.uint16) * 16)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(ImageDecodeError, match=name):
        decode_image(path)
