"""Recipes: TOML that names features, preparers, a learner and a validation scheme."""
