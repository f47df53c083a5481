"""Rewrites of a prims graph. `pipeline.py` lists them in order."""
