"""The rows of `make benchmark`. Nothing was tuned to these seeds, grids or class sizes."""
