"""Networks that are written in code: those of `zoo:NAME`, and random ones."""
