"""Serves calls of a Python function: traces one, guards what the trace assumed, and caches the programs."""
