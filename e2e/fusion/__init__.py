"""Cut a graph into the kernels that a runtime would launch."""
