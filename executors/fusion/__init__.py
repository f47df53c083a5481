"""Decides which nodes reach memory, and which of them share a kernel."""
