"""Running a bundle's graphs with ONNX Runtime."""
