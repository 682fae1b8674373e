"""Runs on several devices and hosts: the mesh, the sharding rules, and the distribution of independent jobs."""
