"""Layers that models share.

Shapes: B rows, D embedding width, Fc context fields, Fa candidate fields, F = Fc + Fa.
A context tensor has B rows, or one row that stands for all B. Layers broadcast it, so work that
depends on the context alone is done once for a slate.
"""
