"""The code that `elt export` puts in a Hugging Face folder, and the bundler that frees it from this project."""
