"""What composes the rest."""
