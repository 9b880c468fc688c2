"""Runs transformers' blocks fused, without a copy of any model's `forward`.

docs/internals/fuser.md explains how. From the bottom up:

- `overlay` and `deferred`: the stand-ins for a module and for a tensor that a `forward` is given.
- `rotation`: the autograd node of the rotary embedding, and of the norms before it.
- `formulas` and `rotary`: what a norm, an activation or a rotary embedding computes.
- `probe` and `layout`: which modules of a block form chains.
- `calls`: one call of a fused block.
- `fusion`: the class swap, and the row in `BLOCK_FUSERS`.
"""
