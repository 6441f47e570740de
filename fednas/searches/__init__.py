"""The ways to arrive at a network. Each gives its list of stages, as a `Recipe`."""
