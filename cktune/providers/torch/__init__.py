"""PyTorch's own calls, on views of the same memory."""
