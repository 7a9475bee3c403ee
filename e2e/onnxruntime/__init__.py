"""What ONNX Runtime makes of a graph: its fusions, its channel blocks, and the kernels that result."""
