"""The database under lineage: its tables, connections and locks."""
