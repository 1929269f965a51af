"""Analyses of scalar code, which passes share."""
