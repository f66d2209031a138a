"""Data-parallel PyTorch that loses no step. The rules for repeating and committing are in Go: see internal/elastic."""
