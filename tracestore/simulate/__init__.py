"""Running a model: its statements, handlers, seeding and identity."""
