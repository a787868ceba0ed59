"""The kinds of table that are not plain arrays."""
