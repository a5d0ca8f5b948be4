"""Phase environments and games."""
