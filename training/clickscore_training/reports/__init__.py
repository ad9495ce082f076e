"""Self-contained HTML reports: one for each bundle, and one for a comparison."""
