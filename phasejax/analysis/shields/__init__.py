"""What became of a shielded policy: its violations, and the audits of its shield."""
