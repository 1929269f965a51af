"""Passes that schedule a tile kernel for a CPU, and lower it to vector loops."""
