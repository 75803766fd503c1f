"""The central types, and how an operator is declared."""
