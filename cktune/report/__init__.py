"""Results as terminal tables and JSON."""
