"""Arrays to arrays: resampling, the affine fit, tissue segmentation and geodesic shooting."""
