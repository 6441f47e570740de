"""Every network that FedNAS trains or searches, and the code that computes them quickly."""
