"""Federated learning when clients differ."""
