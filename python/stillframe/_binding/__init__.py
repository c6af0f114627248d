"""The C library as Python sees it: its declarations, its errors, and calls that Ctrl-C can end."""
