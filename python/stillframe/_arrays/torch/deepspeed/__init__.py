"""A DeepSpeed engine as an entry of a state. See docs/guides/deepspeed.md."""
