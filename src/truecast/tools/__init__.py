"""The commands that take finished files: a bundle's, or anyone else's."""
