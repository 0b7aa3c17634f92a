"""Users' files -> tokenised prompts, and the responses that come with them."""
