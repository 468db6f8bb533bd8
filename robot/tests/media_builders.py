"""Builders of the images and videos that the tests read."""

import struct
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

WIDTH, HEIGHT, FPS = 128, 96, 10
INDEX_BITS = 8


def build_field_image(width=WIDTH, height=HEIGHT):
    """Return BGR soil with one green rosette, which Sprig detects."""
    image = np.random.default_rng(0).normal((70, 100, 130), 8, (height, width, 3)).astype(np.uint8)
    for angle in range(0, 180, 45):
        cv2.ellipse(image, (width // 2, height // 2), (24, 6), angle, 0, 360, (50, 170, 70), -1)
    return image


def build_frame(index):
    """Return a field image whose top edge shows `index` in binary."""
    image = np.roll(build_field_image(), index % 8, axis=1)
    bits = (index >> np.arange(INDEX_BITS)) & 1
    image[:16] = 255 * bits.repeat(WIDTH // INDEX_BITS)[:, None]
    return image


def get_frame_index(image):
    bits = image[8, 8 :: WIDTH // INDEX_BITS].mean(axis=1) > 127
    return int((bits << np.arange(INDEX_BITS)).sum())


def write_video(
    name, codec="libx264", frame_count=40, milliseconds=None, rotation=0, audio_seconds=0, **options
):
    """Write a video with a keyframe every 10 frames. `options` are the container's."""
    path = Path(name)
    with av.open(path, "w", container_options=options) as container:
        stream = container.add_stream(codec, FPS, dict(g="10", b="1000000"))
        encoder = stream.codec_context
        encoder.width, encoder.height = WIDTH, HEIGHT
        encoder.pix_fmt = dict(mjpeg="yuvj420p", rawvideo="rgb24").get(codec, "yuv420p")
        encoder.time_base = Fraction(1, 1000 if milliseconds else FPS)
        if rotation:
            stream.set_display_rotation(rotation)
        audio_stream = container.add_stream("aac", 8000) if audio_seconds else None
        for index, timestamp in enumerate(milliseconds or range(frame_count)):
            frame = av.VideoFrame.from_ndarray(build_frame(index), "bgr24")
            frame.pts = timestamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio_stream:
            silence = np.zeros((2, 8000 * audio_seconds), np.float32)
            frame = av.AudioFrame.from_ndarray(silence, "fltp", "stereo")
            frame.sample_rate, frame.pts = 8000, 0
            container.mux(audio_stream.encode(frame) + audio_stream.encode())
    return path


def get_packet_positions(path):
    with av.open(path) as container:
        return [packet.pos for packet in container.demux(video=0) if packet.size]


def zero_bytes(path, start, stop):
    data = bytearray(path.read_bytes())
    data[start:stop] = bytes(len(data[start:stop]))
    path.write_bytes(data)


def write_tiff(name, samples, photometric=2, extra_samples=(), is_planar=False, orientation=1):
    """Write (height, width, bands) `samples`, in layouts that Pillow and OpenCV do not write."""
    height, width, band_count = samples.shape
    planes = samples.transpose(2, 0, 1) if is_planar else samples[None]
    plane_bytes = planes[0].nbytes
    tags = {
        256: [width],
        257: [height],
        258: [8 * samples.itemsize] * band_count,
        262: [photometric],
        273: [8 + index * plane_bytes for index in range(len(planes))],
        274: [orientation],
        277: [band_count],
        279: [plane_bytes] * len(planes),
        284: [2 if is_planar else 1],
        338: list(extra_samples),
        339: ["uif".index(samples.dtype.kind) + 1] * band_count,
    }
    body, entries = planes.tobytes(), []
    for tag, values in tags.items():
        if values:
            value = values[0] if len(values) == 1 else 8 + len(body)
            body += struct.pack(f"<{len(values)}I", *values)
            entries.append(struct.pack("<HHII", tag, 4, len(values), value))
    directory = struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)
    Path(name).write_bytes(b"II*\0" + struct.pack("<I", 8 + len(body)) + body + directory)
    return Path(name)


def write_heic(name, image, exif):
    """Write BGR `image` as a phone held upright does: rotated by `irot`, and by `exif` again."""
    height, width = image.shape[:2]
    with av.open("hevc.mp4", "w") as container:
        stream = container.add_stream("libx265", 1, {"x265-params": "log-level=0:lossless=1"})
        stream.codec_context.width, stream.codec_context.height = width, height
        container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")) + stream.encode())
    with av.open("hevc.mp4") as container:
        configuration = container.streams.video[0].codec_context.extradata
        coded_image = bytes(next(container.demux()))
    exif_item = struct.pack(">I", 6) + exif.tobytes()

    def build_box(kind, *parts):
        return struct.pack(">I4s", 8 + sum(map(len, parts)), kind) + b"".join(parts)

    file_type = build_box(b"ftyp", b"heic", bytes(4), b"mif1heic")
    start = len(file_type) + 8
    locations = [(1, start, len(coded_image)), (2, start + len(coded_image), len(exif_item))]
    properties = [
        build_box(b"hvcC", configuration),
        build_box(b"ispe", struct.pack(">III", 0, width, height)),
        build_box(b"irot", b"\3"),  # three quarter turns anticlockwise
    ]
    metadata = [
        build_box(b"hdlr", bytes(8), b"pict", bytes(13)),
        build_box(b"pitm", struct.pack(">IH", 0, 1)),
        build_box(
            b"iloc",
            struct.pack(">IBBH", 0, 0x44, 0, 2),
            *(struct.pack(">HHHII", item, 0, 1, *extent) for item, *extent in locations),
        ),
        build_box(
            b"iinf",
            struct.pack(">IH", 0, 2),
            build_box(b"infe", struct.pack(">IHH4sx", 2 << 24, 1, 0, b"hvc1")),
            build_box(b"infe", struct.pack(">IHH4sx", 2 << 24, 2, 0, b"Exif")),
        ),
        build_box(b"iref", bytes(4), build_box(b"cdsc", struct.pack(">HHH", 2, 1, 1))),
        build_box(
            b"iprp",
            build_box(b"ipco", *properties),
            build_box(b"ipma", struct.pack(">IIH4B", 0, 1, 1, 3, 0x81, 2, 0x83)),
        ),
    ]
    media = build_box(b"mdat", coded_image, exif_item)
    Path(name).write_bytes(file_type + media + build_box(b"meta", bytes(4), *metadata))
    return Path(name)
