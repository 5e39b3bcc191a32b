"""Sources of synthetic samples: parts that hold the role `generate`."""
