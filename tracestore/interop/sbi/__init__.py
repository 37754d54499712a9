"""sbi: its priors are stored with their parameters."""
