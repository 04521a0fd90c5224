"""The commands for concept graphs and the data sets that they are learned from."""
