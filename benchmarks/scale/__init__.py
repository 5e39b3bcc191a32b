"""Checks that Fedley's time and memory stay within bounds as a run grows."""
