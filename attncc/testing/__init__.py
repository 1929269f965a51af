"""The float64 reference, and the NumPy arithmetic that the checks share."""
