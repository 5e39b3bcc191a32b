"""Samples, networks, local training and scores."""
