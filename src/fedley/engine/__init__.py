"""The round loop, which owns all state, and the workers that run its jobs. It never names a method."""
