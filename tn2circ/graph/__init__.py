"""The one representation: a flat table of nodes, and the algebra on it. It holds no numbers."""
