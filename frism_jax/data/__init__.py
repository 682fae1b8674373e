"""Reads examples, benchmark questions and few-shot episodes from files, data sets and memory, or generates them."""
