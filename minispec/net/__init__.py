"""The draft link. Nothing here imports torch."""
