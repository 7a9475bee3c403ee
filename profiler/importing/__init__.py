"""Read measurements from files into the store."""
