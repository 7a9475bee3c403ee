"""Measurements: their store, importers, and the way from records to a trained predictor."""
