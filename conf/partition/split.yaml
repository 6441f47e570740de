# each of the data's own clients becomes several
name: split
_target_: fednas.data.natural.SplitSites
clients: null
parts: 3
