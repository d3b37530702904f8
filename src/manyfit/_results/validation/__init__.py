"""How well fits predict rows that they have not seen."""
