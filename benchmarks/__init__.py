"""Benchmarks of Fedley. Run `peers`, `methods` or `scale` with `python -m` from the repository root."""
