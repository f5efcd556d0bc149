"""Build `report.html` and its figures from a store's tables. Imports neither torch nor Ray."""
