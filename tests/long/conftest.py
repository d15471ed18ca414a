"""These checks take minutes, so each is a program of its own: `python -m tests.long.NAME`."""

collect_ignore_glob = ["*.py"]
