"""What lets others open a transformers or PEFT model: its files, and the plan of its weights."""
