"""Training: a click log in, a published bundle out. Needs the `train` extra."""

import os

# PyTorch's idle threads spin for milliseconds, which makes training ten times slower on shared cores.
# More spins wake a thread sooner on an idle machine; fewer give its core up sooner.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
