# natural if the data has its own clients, and lda if not
name: auto
_target_: fednas.data.natural.Auto
clients: null # as many as the data has, or 4
alpha: 0.5
min_images: 10
