"""The adapter behind stillframe.lightning."""
