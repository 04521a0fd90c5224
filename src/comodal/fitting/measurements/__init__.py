"""Preparing tables of measurements for a fit: counts, covariates, and columns that two views both hold."""
