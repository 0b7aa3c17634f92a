"""What a person reads: progress, status, summaries and exports. No torch."""
