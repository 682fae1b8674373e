"""The benchmark of FRISM as published and of IP-Merging, on the demo's models."""
