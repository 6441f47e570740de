"""The stages of space=backbones, in their order: fitting, halving, heads and tuning."""
