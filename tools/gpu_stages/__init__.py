"""The stages of `tools/gpu_check.py`. Each module is a program, which that tool starts."""
