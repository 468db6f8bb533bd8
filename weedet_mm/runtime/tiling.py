"""Cutting a large image into overlapping square tiles, and merging their detections."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from weedet_mm.runtime.detections import Detections, compute_box_ious
from weedet_mm.runtime.images import Size, compute_fitted_size

OVERLAP_FRACTION = 0.2  # a plant up to this fraction of a tile is complete in some tile
SEAM_MARGIN_FRACTION = 0.02  # of the tile size: a box this near a seam counts as truncated
MERGE_IOU = 0.5


@dataclass(frozen=True, slots=True)
class Tile:
    """A window of an image, and the core region whose detections it reports."""

    window: tuple[int, int, int, int]  # x1, y1, x2, y2 in the image
    core: tuple[float, float, float, float]  # likewise; the cores cover the plane, each point once

    def contains_centres(self, boxes: np.ndarray) -> np.ndarray:
        """Return an (n,) mask of the (n, 4) boxes, in image pixels, centred in this tile's core."""
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        return ((centres >= self.core[:2]) & (centres < self.core[2:])).all(axis=1)


def compute_tile_grid(size: Size, tile_size: int | None) -> list[Tile]:
    """Return the tiles of an image of `size`, by rows. Without `tile_size`, one covers it all."""
    columns, rows = (_compute_spans(length, min(tile_size or length, length)) for length in size)
    return [
        Tile((x1, y1, x2, y2), (left, top, right, bottom))
        for y1, y2, top, bottom in rows
        for x1, x2, left, right in columns
    ]


def _compute_spans(length: int, size: int) -> list[tuple[int, int, float, float]]:
    step_count = math.ceil((length - size) / (size * (1 - OVERLAP_FRACTION)))
    starts = [round(step * (length - size) / max(step_count, 1)) for step in range(step_count + 1)]
    seams = [-math.inf, *((left + size + right) / 2 for left, right in pairwise(starts)), math.inf]
    cores = pairwise(seams)
    return [(start, start + size, *core) for start, core in zip(starts, cores, strict=True)]


def crop_tile(image: np.ndarray, size: Size, tile: Tile) -> tuple[np.ndarray, np.ndarray]:
    """Return `tile` of the resized `image`, and its (4,) xyxy scale from the original `size`."""
    scale = np.tile(np.divide(image.shape[1::-1], size), 2)
    x1, y1, x2, y2 = np.rint(tile.window * scale).astype(int)
    return image[y1:y2, x1:x2], scale


def compute_working_size(size: Size, input_size: Size, tile_size: int | None) -> Size:
    """Return the size to resize an image to, so that it or each tile just fits `input_size`."""
    lengths = zip(input_size, size, strict=True)
    scale = min(limit / min(tile_size or length, length) for limit, length in lengths)
    return compute_fitted_size(size, round(scale * max(size)))


def merge_tiles(
    tiles: Sequence[Tile], tile_detections: Sequence[Detections], class_agnostic: bool = False
) -> Detections:
    """Return the image's detections by descending score, given each tile's in tile coordinates.

    Boxes that match where two tiles overlap are one plant, which gets the highest-scoring box that
    no seam truncates, or else the union of its parts. Any other box is kept by the tile whose core
    contains its centre. If `class_agnostic`, boxes of different classes can match too.
    """
    if len(tiles) == 1:
        return tile_detections[0]
    tile_indices = np.repeat(np.arange(len(tiles)), list(map(len, tile_detections)))
    windows = np.array([tile.window for tile in tiles], float)
    merged = Detections.concatenate(tile_detections)
    boxes, scores = merged.boxes + np.tile(windows[tile_indices, :2], 2), merged.scores.copy()
    indices_by_tile = [np.flatnonzero(tile_indices == index) for index in range(len(tiles))]
    pairs = zip(tiles, indices_by_tile, strict=True)
    keep = np.concatenate([tile.contains_centres(boxes[indices]) for tile, indices in pairs])
    at_seam = (windows > 0) & (windows < np.tile(windows.max(axis=0)[2:], 2))
    margin = SEAM_MARGIN_FRACTION * (windows[0, 2:] - windows[0, :2]).max()
    is_truncated = (at_seam[tile_indices] & (abs(boxes - windows[tile_indices]) < margin)).any(
        axis=1
    )
    labels = np.zeros_like(merged.labels) if class_agnostic else merged.labels
    for group in _group_duplicates(Detections(boxes, scores, labels), indices_by_tile, windows):
        best_index = max(group, key=lambda index: (not is_truncated[index], scores[index]))
        if is_truncated[best_index]:
            boxes[best_index] = [*boxes[group, :2].min(axis=0), *boxes[group, 2:].max(axis=0)]
        keep[group] = False
        keep[best_index] = True
    order = np.argsort(-scores[keep], kind="stable")
    return Detections(boxes, scores, merged.labels)[keep][order]


def _group_duplicates(
    detections: Detections, indices_by_tile: list[np.ndarray], windows: np.ndarray
) -> Iterable[list[int]]:
    """Return groups of box indices, with at most one per tile, joining the best matches first."""
    boxes, scores, labels, matches = detections.boxes, detections.scores, detections.labels, []
    for tile_a, tile_b in np.argwhere(np.triu(compute_box_ious(windows, windows) > 0, 1)):
        pair = windows[[tile_a, tile_b]]
        bounds = np.tile(pair[:, :2].max(axis=0), 2), np.tile(pair[:, 2:].min(axis=0), 2)
        indices_a, indices_b = indices_by_tile[tile_a], indices_by_tile[tile_b]
        ious = compute_box_ious(boxes[indices_a].clip(*bounds), boxes[indices_b].clip(*bounds))
        for row, column in np.argwhere(ious > MERGE_IOU):
            box_a, box_b = indices_a[row], indices_b[column]
            if labels[box_a] == labels[box_b]:
                strength = ious[row, column] * scores[box_a] * scores[box_b]
                matches.append((strength, box_a, tile_a, box_b, tile_b))
    groups: dict[int, dict[int, int]] = {}  # for each box: its group's boxes, by tile
    for _, box_a, tile_a, box_b, tile_b in sorted(matches, reverse=True):
        group_a, group_b = groups.get(box_a, {tile_a: box_a}), groups.get(box_b, {tile_b: box_b})
        if group_a.keys().isdisjoint(group_b):
            joined = group_a | group_b
            groups |= dict.fromkeys(joined.values(), joined)
    return {id(group): list(group.values()) for group in groups.values()}.values()
