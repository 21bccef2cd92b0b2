"""A model as torch.export programs that are valid over the declared ranges."""
