import os

os.environ["OMP_NUM_THREADS"] = "1"  # tests run in several processes
