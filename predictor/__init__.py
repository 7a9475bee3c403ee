"""The learned latency model: its inputs, its network, training and inference."""
