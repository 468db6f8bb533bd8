"""Converting images of more than 8 bits per sample to 8 bits."""

import cv2
import numpy as np

SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
MAX_REFLECTANCE = 2  # a float image with a white level of 1 exceeds it in highlights
MAX_OUTLIER_FRACTION = 0.001  # hot pixels


def decode_high_bit_depth(data: bytes) -> np.ndarray:
    """Decode a PNG or TIFF to 8-bit RGB. OpenCV applies a TIFF's orientation, but not a PNG's."""
    try:
        samples = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error as error:
        raise ValueError(error.err) from error
    if samples is None:
        raise ValueError("it is corrupt, or has a sample type that is not read, such as float16")
    samples = np.atleast_3d(samples)
    image = convert_to_uint8(samples[..., :3] if samples.shape[2] >= 3 else samples[..., :1])
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB if image.shape[2] == 3 else cv2.COLOR_GRAY2RGB)


def convert_to_uint8(samples: np.ndarray) -> np.ndarray:
    """Scale `samples` linearly, so that 0 stays black and the white level becomes 255.

    Cameras store 10 to 14 bits in a 16-bit file and seldom record which. So the white level is
    that of the smallest sensor bit depth that contains the samples, or 1 for floats near 0 to 1.
    Outliers and the type's maximum, which often marks missing data, do not count.
    """
    is_float = samples.dtype.kind == "f"
    type_max = np.finfo(samples.dtype).max if is_float else np.iinfo(samples.dtype).max
    valid_samples = samples[(samples > 0) & (samples < type_max)]

    def contains_samples(limit: int) -> bool:
        outlier_count = int(np.count_nonzero(valid_samples > limit))
        return outlier_count <= MAX_OUTLIER_FRACTION * valid_samples.size

    if is_float and contains_samples(MAX_REFLECTANCE):
        return np.rint(np.nan_to_num(samples).clip(0, 1) * 255).astype(np.uint8)
    for bit_depth in SENSOR_BIT_DEPTHS:
        white_level = int(min(2**bit_depth - 1, type_max))
        if contains_samples(white_level):
            clipped = np.nan_to_num(samples).clip(0, white_level)
            return (clipped // ((white_level + 1) // 256)).astype(np.uint8)
    raise ValueError(
        f"its {samples.dtype} samples reach {valid_samples.max():g}, expected at most 65535. "
        "Convert it to 8 or 16 bits"
    )
