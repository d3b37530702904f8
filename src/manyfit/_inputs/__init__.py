"""The caller's data, validated and reduced to columns and labels."""
