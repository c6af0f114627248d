"""A state as a tree of values: encoding it, decoding it, and comparing it with a saved one."""
