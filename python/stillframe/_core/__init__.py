"""The Checkpointer, and the restore that it and every adapter share."""
