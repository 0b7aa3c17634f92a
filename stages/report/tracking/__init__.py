"""A run's metrics as one file, and in wandb and TensorBoard."""
