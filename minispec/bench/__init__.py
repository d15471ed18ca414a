"""Benchmarks, traces and predictions: `python -m minispec.bench`."""
