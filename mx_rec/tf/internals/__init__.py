"""Private TensorFlow APIs, and the differences between TensorFlow versions."""
