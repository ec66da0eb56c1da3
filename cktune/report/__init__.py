"""Results as terminal tables, JSON, HTML, Markdown and JUnit XML."""
