"""Who holds the weights and steps the optimizer: Accelerate on one device, DeepSpeed on several."""
