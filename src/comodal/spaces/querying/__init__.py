"""Searching as an application does: typed and uploaded queries, against a gallery that stays open."""
