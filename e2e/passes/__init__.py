"""Functions from a graph to a graph. They run after loading and before fusion."""
