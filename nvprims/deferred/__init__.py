"""Queues eager ATen calls, and runs each queue as one compiled program."""
