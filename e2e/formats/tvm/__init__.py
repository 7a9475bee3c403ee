"""Read Relay and Relax, and write them as an ONNX graph of TVM's operators."""
