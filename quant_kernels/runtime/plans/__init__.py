"""Plans: whatever follows from a call's signature is decided once.

A layer's Python code checks its input, picks a backend, tiles and kernel variants, and makes views.
All of that depends only on shapes, strides, dtypes and settings. So the first call with a signature
runs the code while `recorder` notes each allocation, kernel launch and PyTorch op. `program` writes
those out as one straight-line function, and `cache` runs that function for every later call.

Where the token count changes from call to call, `templates` derives each count's plan from one
recording, with the integers of `sizes` and the rules of `geometry`.

A plan that runs often is written once more by `graphed`, so that `replay` can give all its launches
to the GPU as one CUDA graph.
"""
