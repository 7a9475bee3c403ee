"""Read and write users' files. Every package may import this folder."""
