"""The adapter behind stillframe.accelerate. Trainer is built on Accelerate, and uses it too."""
