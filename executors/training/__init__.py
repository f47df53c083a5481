"""Splits a traced graph into forward and backward, and runs the two under autograd."""
