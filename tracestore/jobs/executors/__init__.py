"""Where a job's tasks run: a process pool, any executor, a child process for the model."""
