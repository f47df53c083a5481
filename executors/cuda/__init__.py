"""Writes CUDA C++ for a scheduled group."""
