"""Reports what a memory has learned, whether it helps and what it costs, as text and as an HTML page."""
