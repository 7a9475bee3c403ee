"""Build programs and time them on real hardware. docs/profiling.md describes the method."""
