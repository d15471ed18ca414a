"""Runs a batch: loads the model, sizes its memory and records its graphs, or simulates it all."""
