"""Commands that look at data and change nothing."""
