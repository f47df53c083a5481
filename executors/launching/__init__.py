"""A compiled graph as plain data, and the function that runs it."""
