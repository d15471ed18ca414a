"""One file for each wire format: its fields, what they mean, and how its answer is written."""
