"""Between symbols and bytes, in exact integer arithmetic."""
