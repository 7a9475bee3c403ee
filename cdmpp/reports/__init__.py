"""The files of `--report` and `--trace`."""
