"""Keys, ids and times, as group numbers and orders of rows."""
