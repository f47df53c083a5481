"""Keeps a name that released pickles refer to."""
