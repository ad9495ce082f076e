"""Training: a click log in, a published bundle out. Needs the `train` extra."""

import os

# PyTorch's idle threads spin for milliseconds, which makes training ten times slower on shared cores.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
