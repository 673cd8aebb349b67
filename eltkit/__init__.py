"""The `elt` command: all that prepares for a run of `train_elt` or uses its results."""
