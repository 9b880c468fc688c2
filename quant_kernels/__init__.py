"""Formats, scale layouts, the PyTorch reference and the Triton kernels. Plain tensors only."""
