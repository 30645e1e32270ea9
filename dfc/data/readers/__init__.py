"""From folders, tables and array files to a Collection."""
