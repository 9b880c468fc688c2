"""Training on several ranks: DTensor weights, quantized gathers, and GEMMs with collectives."""
