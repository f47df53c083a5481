"""Computes large logits a chunk of rows at a time, so that they are never in memory whole."""
