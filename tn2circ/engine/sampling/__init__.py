"""Exact samplers: ancestral for monotone circuits, in canonical form for squared ones."""
