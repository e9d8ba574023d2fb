"""Distances between rows that are not plain points: sets, documents, mixed rows and shapes.

A *ruler* loads some rows' points as *items* of its own, and measures those. Every method gets at
them through `things.Things`, `scanned.Scanned` or a table of distances.
"""
