"""Speed, memory and agreement, measured on whole processes. docs/benchmarks.md has the commands and results."""
