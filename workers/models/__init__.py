"""One decoder, assembled from shared blocks as a spec says."""
