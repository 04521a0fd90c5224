"""Finding mismatched pairs, to discount them in a fit or to list them."""
