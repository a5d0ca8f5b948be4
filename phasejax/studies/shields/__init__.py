"""Training under a learned shield, and campaigns that compare shields."""
