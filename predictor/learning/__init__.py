"""Train and adapt the network. Only this folder needs torch."""
