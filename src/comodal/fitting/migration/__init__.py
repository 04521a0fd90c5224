"""Changing encoders: the best map into one view, and a forecast of each way to use it."""
