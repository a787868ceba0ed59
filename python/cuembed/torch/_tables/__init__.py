"""A table as a parameter, and what is kept on it: its cache, its table sets, its optimizer."""
