"""Make a graph what PyTorch would run: its operators, autocast's casts, and the copies that strides call for."""
