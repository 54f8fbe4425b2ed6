"""Records, wire parsers, the journal and store, importers and metric queries. Internal."""
