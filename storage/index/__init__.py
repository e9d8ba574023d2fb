"""Indexes: directories over pages of rows, for one run or stored in the database."""
