"""Reading shelves in sequence."""
