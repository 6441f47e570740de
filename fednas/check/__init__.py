"""Whether a device computes the right thing: real tasks there, against float64 on the CPU."""
