"""PyTorch's client."""
