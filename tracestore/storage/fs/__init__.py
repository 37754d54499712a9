"""Local and remote folders, atomic files and downloads."""
