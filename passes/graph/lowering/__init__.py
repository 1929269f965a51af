"""The scalar code that options-into-regions writes for checks and for dropout."""
