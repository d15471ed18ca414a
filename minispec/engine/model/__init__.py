"""The forward pass, and the loading of its weights."""
