"""The refs, the kernels and the meta rules, checked against eager over PyTorch's operator database."""
