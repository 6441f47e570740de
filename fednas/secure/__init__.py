"""The cryptography of secure aggregation. Every primitive comes from `cryptography`."""

MIN_IMAGES = 5  # that any total or figure covers, unless a site chooses otherwise
