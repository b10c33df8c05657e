"""For methods on frozen encoders: k-shot data sets, prompts, encoding and its cache, and feature files."""
