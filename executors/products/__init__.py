"""Kernels for products of few rows and attention for few queries, which are bound by memory as decoding is."""
