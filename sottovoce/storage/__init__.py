"""Files on disk: atomic writes, versioned formats, event logs, and the migration of old formats."""
