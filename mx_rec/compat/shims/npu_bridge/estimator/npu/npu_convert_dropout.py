"""Scripts import this module to select the device's dropout kernel. Here dropout always uses TensorFlow's."""
