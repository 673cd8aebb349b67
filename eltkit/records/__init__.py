"""Writing, auditing and reproducing the folders that the challenge accepts."""
