"""What a client does with its data: one LightningModule per method."""
