"""Model loading: checkpoint resolution, memory estimation and device placement."""
