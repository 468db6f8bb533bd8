"""The index of each decoded frame of a video file, counting the frames that were lost before it.

FFmpeg skips corrupt data, often without an error. A gap between timestamps does not prove a loss,
since frame rates vary, so each container's own evidence is used.
"""

from typing import cast

from av import Packet, VideoFrame, VideoStream
from av.container import InputContainer

AVI_CHUNK_HEADER_BYTES = 8
RAW_FORMATS = ("h264", "hevc")  # with no container, zeroed sectors become part of a packet
ZEROED_SECTOR = bytes(512)
# By format, the maximum bytes between two packets of an intact file. More is skipped data.
MAX_GAP_BYTES = dict(matroska=128, flv=128, asf=4096)
MAX_REORDER_SECONDS = 0.5  # between a packet's position in the file and its presentation time
MAX_DELAY_SECONDS = 0.1  # a container's duration can include an encoder's delay
MAX_LISTED_RANGES = 10


class FrameCounter:
    """Takes the packets of all streams, and the frames that are decoded from `stream`."""

    def __init__(self, container: InputContainer, stream: VideoStream, fps: float) -> None:
        self.container, self.stream, self.fps = container, stream, fps
        self.format_name = get_format_name(container)
        self.next_index = 0
        self.has_fields = False  # a field of an interlaced frame can be a packet by itself
        self.lost_ranges: list[range] = []
        self.corrupt_ranges: list[range] = []

    def add_packet(self, packet: Packet) -> None:
        """Record a demuxed packet of any stream."""
        raise NotImplementedError

    def add_decoding_error(self) -> None:
        """Record that decoding the latest packet failed."""

    def count_lost_before(self, frame: VideoFrame) -> int:
        """Return the number of frames lost between the previous frame and `frame`."""
        raise NotImplementedError

    def count_lost_at_end(self) -> int:
        """Return the number of frames lost after the last decoded frame."""
        raise NotImplementedError

    def add_frame(self, frame: VideoFrame) -> int:
        """Return the index of `frame`."""
        self.has_fields = frame.interlaced_frame
        self.skip_frames(self.count_lost_before(frame))
        if frame.is_corrupt:
            _append_range(self.corrupt_ranges, self.next_index, 1)
        self.next_index += 1
        return self.next_index - 1

    def get_time(self, frame: VideoFrame) -> float:
        """Return the timestamp of `frame`, the latest to be added, in seconds."""
        if frame.best_effort_timestamp is None:
            return (self.next_index - 1) / self.fps
        return float(frame.best_effort_timestamp * self.stream.time_base)

    def skip_frames(self, count: int) -> None:
        """Record the next `count` frames as lost."""
        if count > 0:
            _append_range(self.lost_ranges, self.next_index, count)
            self.next_index += count

    def format_losses(self) -> list[str]:
        """Return one message for the lost frames and one for the corrupt frames, if any."""
        ranges_by_issue = {
            "cannot be decoded": self.lost_ranges,
            "are partly corrupt": self.corrupt_ranges,
        }
        return [
            f"{sum(map(len, ranges))} of {self.next_index} frames {issue} "
            f"({_format_ranges(ranges)})"
            for issue, ranges in ranges_by_issue.items()
            if ranges
        ]


class SequenceCounter(FrameCounter):
    """For AVI and raw streams, whose packets have an order but no presentation time."""

    def __init__(self, container: InputContainer, stream: VideoStream, fps: float) -> None:
        super().__init__(container, stream, fps)
        # AVI's demuxer numbers the packets that it finds. The file's index has their true numbers.
        entries = stream.index_entries if self.format_name == "avi" else ()
        self.indices_by_position = {
            entry.pos + AVI_CHUNK_HEADER_BYTES: index for index, entry in enumerate(entries)
        }
        stream.codec_context.copy_opaque = True  # from each packet to its frame
        self.lost_packets: set[int] = set()
        self.packet_count = self.skipped_count = 0
        self.last_dts, self.max_dts_step = 0, 1

    def add_packet(self, packet: Packet) -> None:
        if packet.stream_index != self.stream.index:
            return
        index = self.indices_by_position.get(packet.pos or 0, self.packet_count)
        skipped_indices = range(self.packet_count, index)
        self.lost_packets.update(skipped_indices)
        self.skipped_count += len(skipped_indices)
        self.packet_count += len(skipped_indices) + 1
        packet.opaque = self.packet_count - 1
        if self.format_name in RAW_FORMATS and ZEROED_SECTOR in bytes(packet):
            self.lost_packets.add(self.packet_count)  # at least one
            self.packet_count += 1
        if packet.dts is not None:
            self.max_dts_step = max(self.max_dts_step, packet.dts - self.last_dts)
            self.last_dts = packet.dts

    def get_time(self, frame: VideoFrame) -> float:
        if self.max_dts_step > 1 and self.format_name == "avi":  # empty chunks pad a variable rate
            return super().get_time(frame)
        return (self.next_index - 1) / self.fps

    def add_decoding_error(self) -> None:
        self.lost_packets.add(self.packet_count - 1)

    def count_lost_before(self, frame: VideoFrame) -> int:
        index = self.next_index
        if (self.lost_packets or self.lost_ranges) and not self.has_fields:
            # After a loss, a decoder drops frames without an error until the next keyframe.
            index = max(
                index, cast(int, frame.opaque or 0) - self.stream.codec_context.reorder_depth
            )
        while index in self.lost_packets:
            index += 1
        return index - self.next_index

    def count_lost_at_end(self) -> int:
        lost_count = sum(index >= self.next_index for index in self.lost_packets)
        if (unread_count := len(self.indices_by_position) - self.packet_count) > 0:
            return lost_count + unread_count
        # AVI's header gives the length in steps of the time base.
        unread_steps = self.stream.frames - self.last_dts - self.max_dts_step
        mean_step = max(self.last_dts / max(self.packet_count - 1, 1), 1)
        return lost_count + max(round(unread_steps / mean_step) - self.skipped_count, 0)


class TimestampCounter(FrameCounter):
    """Matches the presentation times of packets and frames."""

    def __init__(self, container: InputContainer, stream: VideoStream, fps: float) -> None:
        super().__init__(container, stream, fps)
        self.packet_count = self.packet_position = self.end_position = self.uncounted_gap = 0
        self.start_time = self.end_time = 0.0  # of all streams
        self.first_packet_time: float | None = None
        self.frame_time = self.corrupt_until = float("-inf")
        self.has_skipped_data = False
        self.undecoded_times: list[float] = []

    def add_packet(self, packet: Packet) -> None:
        self._track_position(packet)
        is_video = packet.stream_index == self.stream.index
        self.packet_count += is_video
        if packet.pts is None:
            return
        time = float(packet.pts * packet.time_base)
        self.start_time = min(self.start_time, time)  # negative for an audio encoder's delay
        self.end_time = max(self.end_time, time + float((packet.duration or 0) * packet.time_base))
        if not is_video:
            return
        if self.has_skipped_data or packet.is_corrupt:
            self.corrupt_until, self.has_skipped_data = time + MAX_REORDER_SECONDS, False
        if self.first_packet_time is None:
            self.first_packet_time = time
        # A cut by stream copy keeps packets from before the cut, which are not for display.
        if not packet.is_discard and time >= self.first_packet_time:
            self.undecoded_times.append(time)

    def count_lost_before(self, frame: VideoFrame) -> int:
        if frame.pts is None:
            return 0
        time = float(frame.pts * self.stream.time_base)
        previous_time, self.frame_time = self.frame_time, time
        if frame.is_corrupt:
            self.corrupt_until = max(self.corrupt_until, time)
        lost_count = sum(previous_time < other < time for other in self.undecoded_times)
        self.undecoded_times = [other for other in self.undecoded_times if other > time]
        if not self.next_index:
            return lost_count
        missing_count = round(max(time - previous_time, 0) * self.fps) - 1
        late_count, self.uncounted_gap = self.uncounted_gap, 0
        if previous_time < self.corrupt_until and self.format_name != "mov":  # MP4 skips no packet
            return max(lost_count, missing_count) + late_count
        if self.format_name == "asf":  # its packet positions show a gap one frame late
            self.uncounted_gap = max(missing_count - lost_count, 0)
        if self.has_fields or self.stream.codec_context.name == "vp8":  # it has hidden frames
            return min(lost_count, missing_count)
        return lost_count

    def count_lost_at_end(self) -> int:
        lost_count = len(self.undecoded_times) // (2 if self.has_fields else 1)
        if self.format_name == "mov":
            return lost_count + max(len(self.stream.index_entries) - self.packet_count, 0)
        if self.container.duration_estimation_method != "stream":  # the file declares none
            return lost_count
        missing_seconds = (self.container.duration or 0) / 1e6 - self.end_time + self.start_time
        has_delay = self.container.streams.audio or self.format_name != "matroska"
        if missing_seconds < (MAX_DELAY_SECONDS if has_delay else 0):
            return lost_count
        return lost_count + round(missing_seconds * self.fps)

    def _track_position(self, packet: Packet) -> None:
        if self.format_name not in MAX_GAP_BYTES or packet.pos is None:
            return
        if packet.pos != self.packet_position:  # laced packets have one position
            gap = packet.pos - self.end_position
            if self.end_position and gap > MAX_GAP_BYTES[self.format_name]:
                self.has_skipped_data = True
            self.end_position = self.packet_position = packet.pos
        self.end_position += packet.size


def get_format_name(container: InputContainer) -> str:
    """Return the demuxer's first name: "mov" for MP4, and "matroska" for WebM."""
    return container.format.name.partition(",")[0]


def build_frame_counter(container: InputContainer, stream: VideoStream, fps: float) -> FrameCounter:
    """Return the counter that suits the format of `container`."""
    is_sequence = get_format_name(container) in ("avi", *RAW_FORMATS)
    return (SequenceCounter if is_sequence else TimestampCounter)(container, stream, fps)


def _append_range(ranges: list[range], start: int, count: int) -> None:
    is_adjacent = ranges and ranges[-1].stop == start
    ranges.append(range(ranges.pop().start if is_adjacent else start, start + count))


def _format_ranges(ranges: list[range]) -> str:
    texts = [
        f"{indices[0]}-{indices[-1]}" if len(indices) > 1 else str(indices[0])
        for indices in ranges[:MAX_LISTED_RANGES]
    ]
    return ", ".join(texts) + (", ..." if len(ranges) > MAX_LISTED_RANGES else "")
