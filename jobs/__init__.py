"""Defining, running and refreshing a clustering."""
