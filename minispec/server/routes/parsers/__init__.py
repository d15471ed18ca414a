"""Reasoning and tool calls in a model's text: splitting them out, and enforcing calls."""
