"""Per-image transforms, batch augmentation and packing."""
