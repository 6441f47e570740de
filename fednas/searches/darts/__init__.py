"""The paper's search: clients train a supernet's w and α, and the server averages both."""
