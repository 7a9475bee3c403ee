"""Make a graph a training step. It has to be in PyTorch's operators already."""
