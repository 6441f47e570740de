"""The closed-form head: one common head from all sites' sums, and one fitted at each site."""
