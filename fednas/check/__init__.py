"""The device check runs real training tasks on a device, and compares with float64 on a CPU."""
