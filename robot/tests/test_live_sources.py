import json
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cv2
import pytest
from media_builders import build_frame, get_frame_index, write_video

from weedet_mm.cli import main
from weedet_mm.runtime import VideoError, camera_frames, video_frames
from weedet_mm.runtime.video import streams
from weedet_mm.runtime.video.urls import redact_url

PASSWORD = "hunter2"


class ScriptedHandler(BaseHTTPRequestHandler):
    """Answers each request with the server's next response, and with 503 once there is none."""

    def do_GET(self):
        if not self.server.responses:
            return self.send_error(503)
        response = self.server.responses.pop(0)
        self.send_response(200)
        try:
            if isinstance(response, bytes):  # a file, with no support for ranges
                self.send_header("Content-Length", str(len(response)))
                self.end_headers()
                self.wfile.write(response)
            else:
                self.send_mjpeg(*response)
        except ConnectionError:  # the client has read enough
            return None

    def send_mjpeg(self, indices, stalls):
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        for index in indices:
            jpeg = cv2.imencode(".jpg", build_frame(index))[1].tobytes()
            header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
            self.wfile.write(header.encode() + jpeg + b"\r\n")
        if stalls:
            self.server.test_ended.wait()

    def log_message(self, *arguments):
        """The request line has the password."""


@pytest.fixture
def serve(monkeypatch):
    """Return a function that queues responses on a loopback server and returns its URL."""
    monkeypatch.setattr(streams, "RECONNECT_SECONDS", 0.2)
    monkeypatch.setattr(streams, "RETRY_DELAY_SECONDS", 0.02)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler)
    server.responses, server.test_ended = [], threading.Event()
    threading.Thread(target=server.serve_forever, args=[0.01]).start()

    def queue_responses(*responses, name="live"):
        server.responses += responses
        return f"http://admin:{PASSWORD}@127.0.0.1:{server.server_port}/{name}?pwd={PASSWORD}"

    yield queue_responses
    server.test_ended.set()
    server.shutdown()
    server.server_close()


def load_records():
    return [json.loads(line) for line in Path("out/detections.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("stalls", [False, True])
def test_a_stream_reconnects_and_raises_once_it_stays_lost(serve, stalls, monkeypatch, caplog):
    if stalls:
        monkeypatch.setattr(streams, "TIMEOUT_SECONDS", 1.0)
    frames = video_frames(serve((range(5), stalls), (range(5, 10), False)))
    assert [get_frame_index(next(frames)) for _ in range(10)] == list(range(10))
    with pytest.raises(VideoError, match="lost after 10 frames") as error:
        next(frames)
    assert caplog.text.count("Reconnecting") == 2
    assert PASSWORD not in caplog.text + "".join(traceback.format_exception(error.value))


def test_camera_frames_raises_when_a_stream_is_lost(serve):
    with pytest.raises(VideoError, match="lost after 5 frames"):
        list(camera_frames(serve((range(5), False))))


def test_predict_keeps_its_results_and_exits_1_when_a_stream_is_lost(serve, capfd):
    assert main(["predict", "sprig", serve((range(8), False)), "--out", "out"]) == 1
    records = load_records()
    assert (records[-1]["file"], records[-1]["frame"]) == ("camera", 7)
    assert len(list(video_frames("out/preview/camera.mp4"))) == len(records)
    output = "".join(capfd.readouterr())
    assert "The stream was lost after 8 frames" in output
    assert PASSWORD not in output + Path("out/detections.jsonl").read_text()


@pytest.mark.parametrize("command", ["predict", "bench"])
def test_a_url_that_fails_is_reported_without_its_password(serve, command, capfd):
    assert main([command, "sprig", serve()]) == 1
    assert PASSWORD not in "".join(capfd.readouterr())


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.mov"])
def test_video_frames_reads_every_frame_of_a_url(serve, name):
    """The uncompressed MOV is too large for FFmpeg to seek back from its index in a buffer."""
    data = write_video(name, "rawvideo" if name == "a.mov" else "libx264", 60).read_bytes()
    frames = camera_frames(serve(data, data, name=name))
    assert list(map(get_frame_index, frames)) == list(range(60))


def test_predict_names_a_video_by_url_after_its_file(serve):
    data = write_video("a.mp4", frame_count=4).read_bytes()
    assert main(["predict", "sprig", serve(data, data, name="a.mp4"), "--out", "out"]) == 0
    assert [(row["file"], row["frame"]) for row in load_records()] == [
        ("a.mp4", index) for index in range(4)
    ]


@pytest.mark.parametrize(
    "url, expected",
    [
        ("rtsp://admin:p@ss@camera:554/main", "rtsp://camera:554"),
        ("rtsp://camera/user=admin&password=secret", "rtsp://camera"),
        ("rtsp://admin:se/cret@camera/main", "rtsp://..."),
        ("http://camera?token=secret", "http://camera"),
    ],
)
def test_redact_url_keeps_only_the_host(url, expected):
    assert redact_url(url) == expected


def test_a_lost_local_camera_raises(monkeypatch, capsys):
    write_video("a.avi", "mjpeg", frame_count=3)
    open_capture = cv2.VideoCapture

    class UnpluggedCamera:
        """Gives three frames, and then fails as OpenCV does."""

        def __new__(cls, index):
            return open_capture("a.avi")

    monkeypatch.setattr(cv2, "VideoCapture", UnpluggedCamera)
    with pytest.raises(VideoError, match="Camera 3 stopped after 3 frames"):
        list(camera_frames(3))
    assert main(["predict", "sprig", "3", "--out", "out", "--frames", "1"]) == 0
    assert Path("out/preview/camera.mp4").exists()
    assert main(["predict", "sprig", "3", "--out", "out", "--overwrite"]) == 1
    assert "Camera 3 stopped" in capsys.readouterr().err
