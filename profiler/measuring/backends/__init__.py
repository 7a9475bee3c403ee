"""The runtimes that programs can really run in."""
