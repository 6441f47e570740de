name: iid
_target_: fednas.data.partition.Iid
clients: 4
min_images: 10
