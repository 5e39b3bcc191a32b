"""Settings, errors, keyed randomness and file writing: what every other layer stands on."""
