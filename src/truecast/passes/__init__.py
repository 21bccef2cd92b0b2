"""A captured program as a faster one. Passes match structure, never a name or a class."""
