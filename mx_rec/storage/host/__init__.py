"""Storage in host memory, with an optional SSD tier."""
