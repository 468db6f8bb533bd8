"""Inference with an exported bundle, without torch: `Detector(bundle)(image)`."""

from weedet_mm.runtime.detections import Detections
from weedet_mm.runtime.detector import Detector
from weedet_mm.runtime.video.frames import camera_frames, newest_frames, video_frames
from weedet_mm.runtime.video.timed_frame import VideoError

__all__ = ["Detections", "Detector", "VideoError", "camera_frames", "newest_frames", "video_frames"]
