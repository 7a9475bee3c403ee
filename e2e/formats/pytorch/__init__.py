"""PyTorch modules, traced on the meta device into ONNX without weights. Only this folder of `e2e/` imports torch."""
