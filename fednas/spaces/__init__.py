"""Search spaces and genotypes, the descriptions of their networks: forms, costs and limits."""
