"""Pictures of states, and animations of episodes."""
