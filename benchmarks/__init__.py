"""Run `python -m benchmarks` on a GPU. Each suite checks its results before it times them."""
