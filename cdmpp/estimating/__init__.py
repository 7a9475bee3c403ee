"""Estimate a model that the user named, and say what the answer assumes."""
