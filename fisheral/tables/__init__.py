"""Users' arrays, frames, files and chunks as checked columns. It knows no model."""
