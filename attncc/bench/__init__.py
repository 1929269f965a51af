"""`attncc bench`: attncc and its baselines, checked and then timed side by side."""
