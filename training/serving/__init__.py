"""Frozen, packed weights: their layers, their checkpoints and the transformers quantizer."""
