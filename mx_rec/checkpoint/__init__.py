"""The checkpoint format, and the saving and restoring of tables. Nothing here imports a framework."""
