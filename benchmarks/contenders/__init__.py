"""Programs that run in the peers' environments, where only PyTorch, NumPy and the peer exist."""
