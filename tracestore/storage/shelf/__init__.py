"""One SQLite file of blocks: reading it, writing it, and keeping few open."""
