"""Aligning encoders of one modality from rows that have no partners: `fit --unpaired`."""
