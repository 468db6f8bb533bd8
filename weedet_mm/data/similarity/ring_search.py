"""Finding near-duplicates that are rotated by any angle, by the rings about each image's centre."""

from collections.abc import Iterator, Sequence

import numpy as np

from weedet_mm.data.similarity.fingerprints import (
    CHUNK_SIZE,
    Fingerprint,
    are_duplicates,
    compute_descriptors,
)

MIN_CANDIDATES = 4  # most similar descriptors per image; a real copy is nearly always among them
# The search continues while it finds copies, up to twice the 7 versions of `weedet data expand`.
MAX_CANDIDATES = 14
MAX_MATRIX_SIZE = 16_000_000  # similarities in memory at once: 64 MB


def find_rotated_duplicates(fingerprints: Sequence[Fingerprint]) -> Iterator[tuple[int, int]]:
    """Yield (earlier index, later index) for copies that have the same centre and aspect ratio."""
    if len(fingerprints) < 2:
        return
    vectors = compute_descriptors(fingerprints)
    batch_size = max(1, min(CHUNK_SIZE, MAX_MATRIX_SIZE // len(vectors)))
    for start in range(1, len(vectors), batch_size):
        indices = np.arange(start, min(start + batch_size, len(vectors)))
        similarity = vectors[indices] @ vectors[: indices[-1]].T
        similarity[:, start:][np.triu_indices(len(indices) - 1)] = -np.inf
        for rank in range(1, MAX_CANDIDATES + 1):
            rows, nearest = np.arange(len(indices)), similarity.argmax(axis=1)
            is_copy = np.isfinite(similarity[rows, nearest]) & are_duplicates(
                [fingerprints[index] for index in indices.tolist()],
                [fingerprints[index] for index in nearest.tolist()],
            )
            yield from zip(nearest[is_copy].tolist(), indices[is_copy].tolist(), strict=True)
            similarity[rows, nearest] = -np.inf
            if rank >= MIN_CANDIDATES:
                indices, similarity = indices[is_copy], similarity[is_copy]
                if not len(indices):
                    break
