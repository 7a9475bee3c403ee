"""From an ONNX model and the user's sizes to a graph with static shapes."""
