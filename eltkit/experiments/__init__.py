"""Finding out which setting is better: `sweep` makes the runs, and `compare` judges runs that exist."""
