"""The wire formats: what each request means, and how its answer is written."""
