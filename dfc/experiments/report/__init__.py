"""`dfc report`: from finished runs to tables, figures and a page."""
