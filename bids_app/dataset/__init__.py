"""Every file format: users' scans and tables, upstream derivatives, our outputs and models."""
