"""Learning from rows without partners: sample them, match them by optimal transport, and validate."""
