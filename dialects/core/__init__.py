"""What every dialect is built from: op classes, types, values and control flow."""
