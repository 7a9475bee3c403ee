"""From the kernels' times to a timeline, and its peak memory."""
