"""Starts the contenders and measures them from outside.

Nothing here imports PyTorch or Fedley. Pages shared with the harness would lower Fedley's proportional set
size and no peer's.
"""
