"""Speculation: the proposers and policies of the target, and the sessions of the drafter."""
