"""Puts an engine behind the HTTP API: its thread, its metrics and its life cycle."""
