"""The program that stands for a library's kernel."""
