"""Tensor parallelism: each rank's share of the model, and how the ranks keep in step."""
