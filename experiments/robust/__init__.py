"""How the default does on real tables, where no model is exactly right."""
