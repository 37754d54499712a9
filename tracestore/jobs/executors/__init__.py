"""Runs a job's tasks: in worker processes, on any executor, or in a child that may crash."""
