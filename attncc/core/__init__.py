"""What all layers share: errors, element types, variants, the logger and the version."""
