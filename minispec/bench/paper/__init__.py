"""`bench paper`: the tables and figures of SPECTRE (arXiv 2605.08151), from `bench run`."""
