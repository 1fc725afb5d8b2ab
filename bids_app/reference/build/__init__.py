"""Rebuild every packaged file: `python -m bids_app.reference.build [WHEELS]`."""
