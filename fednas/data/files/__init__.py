"""From files to pixels: downloading, decoding and the cache."""
