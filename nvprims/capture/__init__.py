"""Traces one call of Python code, and guards what the trace assumed."""
