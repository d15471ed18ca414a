"""How long to wait for drafts and how many to verify: decisions, with no I/O and no tensors."""
