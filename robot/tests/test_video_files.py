from pathlib import Path

import av
import numpy as np
import pytest
from media_builders import (
    FPS,
    build_frame,
    get_frame_index,
    get_packet_positions,
    write_video,
    zero_bytes,
)

from weedet_mm.runtime import VideoError, camera_frames, video_frames
from weedet_mm.runtime.video.frames import decode_frames


def decode_with_errors(path):
    """Return each frame's reported index, the index that it shows, and the errors."""
    errors = []
    frames = list(decode_frames(path, False, errors.append))
    shown_indices = [get_frame_index(frame.image) for frame in frames]
    return [frame.index for frame in frames], shown_indices, " ".join(map(str, errors))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts", "flv", "h264"])
def test_decode_reads_every_frame_of_an_intact_video(suffix):
    path = write_video(f"a.{suffix}", frame_count=20, audio_seconds=0 if suffix == "h264" else 3)
    assert decode_with_errors(path) == (list(range(20)), list(range(20)), "")


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4"])
def test_decode_reports_no_loss_at_a_variable_frame_rate(name):
    milliseconds = [0, 20, 40, 900, 1000, 1020, 3000, 3100, 3200, 3300]
    frames = list(decode_frames(write_video(name, milliseconds=milliseconds), False))
    assert [frame.index for frame in frames] == list(range(10))
    assert [round(1000 * frame.time) for frame in frames] == milliseconds


def test_decode_reads_every_frame_of_an_mp4_cut_by_stream_copy():
    with av.open(write_video("a.mp4")) as source, av.open("cut.mp4", "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in [packet for packet in source.demux() if packet.size][10:]:
            offset = round(15 / FPS / packet.time_base)  # 5 frames after the keyframe
            packet.pts, packet.dts, packet.stream = packet.pts - offset, packet.dts - offset, stream
            target.mux(packet)
    assert decode_with_errors("cut.mp4") == (list(range(25)), list(range(15, 40)), "")


@pytest.mark.parametrize(
    "name, options", [("a.mkv", {}), ("a.avi", {}), ("a.mp4", dict(movflags="faststart"))]
)
def test_decode_reports_the_lost_frames_of_a_truncated_video(name, options):
    path = write_video(name, "mjpeg", **options)
    path.write_bytes(path.read_bytes()[: get_packet_positions(path)[36]])
    indices, shown_indices, errors = decode_with_errors(path)
    assert indices == shown_indices == list(range(36))
    assert "4 of 40 frames cannot be decoded (36-39)" in errors


@pytest.mark.parametrize("name, stop_index", [("a.avi", 21), ("a.mov", 21), ("a.mkv", 22)])
def test_decode_keeps_frame_indices_after_corrupt_data(name, stop_index):
    """Matroska resumes only at its next cluster."""
    path = write_video(name, "mjpeg")
    positions = get_packet_positions(path)
    zero_bytes(path, positions[19] - 8, positions[21] - 40)
    indices, shown_indices, errors = decode_with_errors(path)
    assert indices == shown_indices == [*range(19), *range(stop_index, 40)]
    assert f"{stop_index - 19} of 40 frames cannot be decoded (19-{stop_index - 1})" in errors


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts"])
def test_decode_recovers_h264_indices_after_corrupt_data(suffix):
    path = write_video(f"a.{suffix}")
    positions = get_packet_positions(path)
    zero_bytes(path, positions[13] + 100, positions[17] + 100)
    indices, shown_indices, errors = decode_with_errors(path)
    assert indices[-10:] == shown_indices[-10:] == list(range(30, 40))
    assert f"{40 - len(indices)} of 40 frames cannot be decoded" in errors


def test_decode_reports_corrupt_data_in_raw_h264():
    path = write_video("a.h264")
    positions = get_packet_positions(path)
    zero_bytes(path, positions[13], positions[17])
    assert "cannot be decoded" in decode_with_errors(path)[2]


@pytest.mark.parametrize("read_frames", [video_frames, camera_frames])
def test_the_python_api_raises_after_the_last_decodable_frame(read_frames):
    path = write_video("a.mkv", "mjpeg")
    path.write_bytes(path.read_bytes()[: get_packet_positions(path)[36]])
    frames = read_frames("a.mkv")
    assert [get_frame_index(next(frames)) for _ in range(36)] == list(range(36))
    with pytest.raises(VideoError, match=r"a\.mkv .* 4 of 40"):
        next(frames)


@pytest.mark.parametrize("quarter_turns", [1, 2, -1])
def test_decode_applies_the_display_rotation(quarter_turns):
    [image] = video_frames(write_video("a.mp4", frame_count=1, rotation=90 * quarter_turns))
    assert np.abs(image.astype(int) - np.rot90(build_frame(0), quarter_turns)).mean() < 10


@pytest.mark.parametrize("name", ["text.mp4", "absent.mp4"])
def test_decode_rejects_a_file_that_is_not_a_video(name):
    Path("text.mp4").write_text("text")
    with pytest.raises(VideoError, match=f"{name} cannot be opened"):
        next(video_frames(name))
