"""The pieces that several continual methods have in common."""
