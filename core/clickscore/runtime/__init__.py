"""Running a bundle's graphs with ONNX Runtime.

session.py       `Session`: one loaded graph, on the CPU or a GPU
outputs.py       the names of a graph's outputs
padded.py        `PaddedSession`: a session run at fixed batch sizes, as CUDA graphs need
batch_limits.py  how many rows one run may take, given the lengths of their lists
"""
