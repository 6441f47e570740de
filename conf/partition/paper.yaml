name: paper
_target_: fednas.data.partition.Paper
clients: 16
