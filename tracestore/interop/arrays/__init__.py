"""Array and table files. Each format is read as named arrays, which one importer makes traces."""
