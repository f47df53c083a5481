"""The operators, modes and executors that primTorch's users know."""
