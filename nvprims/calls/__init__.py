"""Serves calls from a cache of compiled entries."""
