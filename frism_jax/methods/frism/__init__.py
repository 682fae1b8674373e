"""FRISM (arXiv 2601.21187) learns a gate for each singular direction of the donor's delta.

Start at `method.py`. `objective.py` has the mathematics, and docs/frism.md says which parts are the paper's.
"""
