"""Build programs and time them on real hardware. docs/measuring.md describes the method."""
