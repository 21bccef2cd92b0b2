"""Recipes: files that a team commits, and `build`, which does what they say."""
