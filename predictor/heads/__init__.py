"""The physical base and the features that each head of the network reads."""
