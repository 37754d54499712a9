"""Running a model with a network: proposals, conditioning and importance sampling."""
