"""The cache of rows in device memory."""
