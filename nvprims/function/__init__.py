"""The way in by `nvprims.jit`."""
