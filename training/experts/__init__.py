"""Mixtures of experts: the grouped layer, token routing, and transformers' expert modules."""
