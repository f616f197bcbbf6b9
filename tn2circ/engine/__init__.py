"""The engine: it evaluates, differentiates and samples graphs."""
