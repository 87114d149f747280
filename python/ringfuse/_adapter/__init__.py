"""What the adapters for PyTorch, TensorFlow and Keras share."""
