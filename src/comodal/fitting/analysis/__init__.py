"""What a fit records for `explain` and `predict`."""
