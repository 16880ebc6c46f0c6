"""Errors, argument validation, chunking, and limits on memory and threads."""
