"""The simulated demonstration cohort."""
