"""The layers that models share.

Shapes, here and in `models`:

    B   rows (examples) in a batch
    D   the embedding width
    Fc  context fields, which describe the user and the request
    Fa  candidate fields, which describe the ad
    F   all fields, Fc + Fa, context first
    N   positions that are treated alike, usually B * D

In equations, e_i is field i's embedding, (D,), and x_0 is all of them end to end, (F * D,). <a, b> is a dot product,
* multiplies elementwise, and [a | b] concatenates.

Layers take the two sides apart, as `context` and `candidate`. A context tensor has B rows, or a single row that
stands for all B, written "1 or B". The single row is a slate: one request's context with its B candidates. Layers
broadcast it, so work that depends on the context alone is done once. One definition thus serves training and every
exported graph.

The attribute paths that lead to parameters and persistent buffers are the keys of `parameters.safetensors`. Renaming
one stops stored versions from being restored.
"""
