"""The graph ops of lookups, updates and collectives, and their gradients."""
