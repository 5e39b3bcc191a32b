"""Run and study folders: the only things that reports, comparisons and resuming read."""
