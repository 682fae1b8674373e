"""The comparison of merge methods that docs/study.md reports. Run it with `python -m benchmarks.study WORK`."""
