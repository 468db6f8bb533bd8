"""`weedet predict` and `weedet bench`. They import torch only for a checkpoint."""
