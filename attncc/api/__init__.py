"""The public functions that hand PyTorch's tensors to `attncc.torch`, and other arrays to the front end."""
