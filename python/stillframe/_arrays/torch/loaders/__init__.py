"""Saves and restores a DataLoader's position, with the random numbers that it draws."""
