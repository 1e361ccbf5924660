"""Read users' arrays, frames, files and chunks as checked columns, without regard to a model."""
