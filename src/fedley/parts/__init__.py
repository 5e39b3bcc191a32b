"""The part protocol: what a method is made of, and what its hooks can see."""
