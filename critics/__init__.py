"""Ready-made critics."""
