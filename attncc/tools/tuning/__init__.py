"""`attncc tune`: searches tilings on the device that is present, and remembers the best configs for later compiles."""
