"""Ways of training beyond the three plain architectures, each a plan over the one rollout and update."""
