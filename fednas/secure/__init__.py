"""The cryptography of secure aggregation, in which the coordinator reads only totals over sites.

Every primitive comes from the `cryptography` package.
"""

MIN_IMAGES = 5  # the fewest images that any total or figure covers, unless a site chooses otherwise
