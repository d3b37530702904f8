"""PySpark frames."""
