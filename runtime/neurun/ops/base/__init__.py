"""What operators are made of: their base classes, options, checks and shared arithmetic."""
