"""FRISM (arXiv 2601.21187) learns a gate for each singular direction of the donor's delta."""
