"""The PyTorch dataset, samplers and transforms that produce training batches."""
