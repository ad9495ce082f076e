"""xDeepFM's Compressed Interaction Network (Lian et al., KDD 2018, arXiv 1803.05170), rearranged for speed.

The CIN treats every embedding coordinate alike, and its logit is a sum over them. So the derivation follows one
coordinate of one row, and the code adds the B and D axes. With no activation, that coordinate's logit is a
polynomial in the fields' values, and a polynomial can be regrouped. Every step is exact, up to rounding, and uses
the same parameters.

Read the files in this order. Each one's docstring derives its step.

1. reference.py   The paper's formula.
2. layer.py       The fold: the last two layers collapse into quadratic forms. Also the modules that models use.
3. slate.py       The split: for one context and many candidates, the context's share is computed once.
4. slate.py       The towers: the terms of degree 3 and 4 in the candidate are cached for each ad.
5. high_terms.py  Those terms, with fewer repeated multiplications.
6. factored.py    For many fields, where steps 2 to 5 would take too much memory: the formula in another order.

monomials.py turns a quadratic form into a dot product, for steps 2 to 5. costs.py chooses among the paths.

Symbols, which are also the variables' names (B, D, F, Fc and Fa are in the legend of `layers`):

    L         the number of layers, `depth`
    H_k       the number of feature maps in layer k, `layer_sizes[k - 1]`; H_0 = F
    kernel_k  (H_k, H_{k-1}, F)  layer k's weights, `kernels[k - 1]`
    output_k  (H_k,)             the weights of layer k's maps in the logit, `outputs[k - 1]`
    maps_k    (H_k,)             layer k's feature maps
    left, right                  the fold's H pairs of quadratic forms, each (H, 1 + F, 1 + F); H is `num_products`
    x         (F,)               the fields' values, context first
    u         (1 + F,)           (1, x). With the 1, a quadratic form u' A u also has linear and constant terms.
    c         (1 + Fc,)          1, then the context fields' values
    a         (Fa,)              the candidate fields' values, so that u = (c, a)
    v         (1 + Fa,)          (1, a)
    qc, qa                       the monomials of c and of a: the product of every two entries

In equations, ' transposes and . is a dot product.
"""
