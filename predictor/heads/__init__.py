"""The physical base and the features that each head of the network reads."""

# Cards and networks store these names.
GPU_LIBRARY, GPU_SCHEDULE, CPU_LIBRARY, CPU_SCHEDULE = "vendor", "tvm", "onnxruntime", "tvm-cpu"
