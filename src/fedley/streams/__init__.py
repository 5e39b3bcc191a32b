"""Streams say who holds which samples, and when. They know nothing of methods."""
