"""What an analyst asks of a space: loadings, joint vectors and predicted columns."""
