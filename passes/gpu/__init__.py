"""Passes that schedule a tile kernel for a GPU, and lower it to one thread's program."""
