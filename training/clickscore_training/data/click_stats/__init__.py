"""Click counts that are gathered while the log is read, for the leakage gate."""
