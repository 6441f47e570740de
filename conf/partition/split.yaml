# Splits each of the data's own clients into `parts` smaller ones.
name: split
_target_: fednas.data.natural.SplitSites
clients: null
parts: 3
