"""What was generated, and what was left to PyTorch."""
