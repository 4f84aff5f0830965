"""The ways in which quantisers store a matrix, and the configs that announce them."""
