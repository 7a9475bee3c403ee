"""The processes that build and run programs."""
