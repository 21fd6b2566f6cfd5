"""Call formats."""
