"""Generators of data that needs no download.

Published results and cache keys depend on this data, so the order of the random draws must not change.
"""
