"""The op tables, device facts, matmul backends and their choice."""
