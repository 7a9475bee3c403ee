"""Write a task as a program that really runs: TIR, or standard ONNX."""
