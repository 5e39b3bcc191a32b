import os

# Flower reads this once, on import.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
