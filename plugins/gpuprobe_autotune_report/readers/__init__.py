"""One module for each format that holds tuning results. `paths` picks among them."""
