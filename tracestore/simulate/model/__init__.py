"""The model as an object: its identity, its code, what it holds, and how it is pickled."""
