"""Types and run-time services that every other package shares."""
