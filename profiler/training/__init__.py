"""From a store to a predictor, and to its scores."""
