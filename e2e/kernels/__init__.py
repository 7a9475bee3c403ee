"""Say what work a task is, and in which dtype, in the terms that measured kernels share."""
