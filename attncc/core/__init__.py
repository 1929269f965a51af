"""What all layers share: errors, element types, variants and the version."""
