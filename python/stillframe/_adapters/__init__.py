"""One folder for each training framework. Only its internals.py names private parts of that."""
