"""What each paper adds, as pure functions."""
