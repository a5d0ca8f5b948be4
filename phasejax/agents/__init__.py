"""Networks, the rollout, the PPO update and the architectures."""
