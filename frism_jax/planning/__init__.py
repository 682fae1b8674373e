"""What `frism plan` and the methods share in order to size a run from shapes alone."""
