"""Frozen pretrained features in place of pictures or texts."""
