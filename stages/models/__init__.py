"""Loading, tokenising, packing and log-probs: what the stages that hold a model share."""
