"""Give each kernel a time: first alone, then inside a model."""
