"""What the parties exchange, as plain data."""
