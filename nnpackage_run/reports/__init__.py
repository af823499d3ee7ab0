"""What the commands print and write for people and for CI."""
