"""The minifiers behind `elt pack`."""
