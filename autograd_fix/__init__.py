"""Find, repair and verify PyTorch autograd mistakes."""
