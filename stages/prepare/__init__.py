"""Users' files -> tokenised prompts."""
