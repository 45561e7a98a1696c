"""TensorFlow's savers, checkpoint objects, warm starts and SavedModel exports, extended to tables."""
