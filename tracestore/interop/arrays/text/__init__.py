"""Tables of text: CSV files and their like, as people and programs save them."""
