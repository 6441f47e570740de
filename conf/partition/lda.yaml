name: lda
_target_: fednas.data.partition.Lda
clients: 4
alpha: 0.5
min_images: 10
