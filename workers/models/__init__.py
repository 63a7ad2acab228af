"""The decoder, and the forward functions of the blocks that it is assembled from."""
