"""`attncc bench`: checks attncc and its baselines, such as cuDNN, then times them side by side."""
