"""The adapter behind stillframe.transformers."""
