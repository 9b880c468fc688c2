"""The weight-only GEMM in CUDA C++, for MXFP8, MXFP4, NVFP4 and Float8 weights as stored.

| file | holds |
|---|---|
| `product.py` | the launches |
| `tiles.py` | which kernel takes a problem, and in what tiles |
| `few_tokens.cu` | the kernel for a few tokens, on any card from Ampere on |
| `many_tokens.cu` | the kernel for more tokens, on Hopper. `arrange_tokens.cu` runs before it |
| `problem.cuh` | the kernels' arguments, each program's share of them, and the last step |
| `operands.cuh` | which elements each thread takes, and how it dequantizes them |
| `scale_reader.cuh` | how `many_tokens.cu` gets its scales |
| `folding.cuh` | how it turns MXFP4 weights into FP8 |
| `hopper.cuh` | the instructions that only Hopper has |
"""
