"""Turns calls of refs into a prims graph."""
