"""The draft link and the HTTP API. Nothing here imports torch."""
