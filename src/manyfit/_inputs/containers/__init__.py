"""Arrays, frames and cubes, as blocks of columns with labels."""
