"""Readers of model files and objects. Each gives an ONNX model without weights, and none runs what it reads."""
