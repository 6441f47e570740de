"""Loggers, which send a run's metrics to Weights & Biases (W&B) or TensorBoard as it trains."""
