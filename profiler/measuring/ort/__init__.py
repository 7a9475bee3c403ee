"""The parts of ONNX Runtime that its back end is made of. The other back ends check their outputs against it."""
