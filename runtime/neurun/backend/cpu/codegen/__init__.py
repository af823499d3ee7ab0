"""A kernel generator for each primitive, for any vector width."""
