"""`attncc tune`: searches tilings on the device that is present, and remembers the winners for later compiles."""
