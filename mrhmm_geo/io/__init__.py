"""Public readers of stored files."""
