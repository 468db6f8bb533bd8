"""Hide the pinned OpenMMLab releases' warnings, which users cannot act on."""

import warnings

PACKAGE_PATTERN = "mm(cv|det|engine|pretrain|yolo)"


def hide_known_warnings() -> None:
    """Hide specific warnings that are never about the user's code."""
    # Emitted when the installer wrote no bytecode. `module` is then matched against the file path.
    warnings.filterwarnings(
        "ignore", category=SyntaxWarning, module=rf".*[/\\]{PACKAGE_PATTERN}[/\\]"
    )
    warnings.filterwarnings("ignore", "torch.meshgrid: in an upcoming release")
    # A progress bar fixes the start method at forkserver, and MMEngine then changes it.
    warnings.filterwarnings("ignore", "Multi-processing start method `fork` is different")


def hide_upstream_warnings() -> None:
    """Hide OpenMMLab's and torch's warnings. For entry points only: some concern user code."""
    # `torch.cuda` reports an old driver or an unsupported GPU. So does whichever module first
    # counts the devices, with this prefix.
    warnings.filterwarnings(
        "ignore", "(?!CUDA initialization)", module=rf"({PACKAGE_PATTERN}|torch(?!\.cuda$))\b"
    )
