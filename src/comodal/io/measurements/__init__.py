"""What tables of measurements add to a view: categories, covariates and single-cell files."""
