"""Weed detectors for MMDetection and MMYOLO.

Importing the package loads no torch. It only installs the patches in `weedet_mm.upstream`.
"""

from weedet_mm.upstream import install_patches

__version__ = "0.3.0"

install_patches()
