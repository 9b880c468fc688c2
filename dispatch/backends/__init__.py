"""Matmul backends. Each says what it refuses and why, and runs a `Gemm`."""
