"""Where rows come from. A manifest is located, then sniffed, then read into the spool."""
