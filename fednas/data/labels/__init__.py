"""Reading and checking what the data says of each image: its class, site, group and split."""
