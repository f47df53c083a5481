"""Runs the stages in order, and turns their plan into a program."""
