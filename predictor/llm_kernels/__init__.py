"""Kernels of language models that the network never saw, priced by small formulas that are fitted on measurements."""
