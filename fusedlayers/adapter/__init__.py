"""What the PyTorch and Paddle adapters share."""
