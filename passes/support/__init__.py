"""Rewriting tools and elementary functions, which passes share."""
