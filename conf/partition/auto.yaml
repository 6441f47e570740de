# Uses the data's own clients if it has any, as partition=natural does, and otherwise lda.
name: auto
_target_: fednas.data.natural.Auto
clients: null # null is as many as the data has, or 4
alpha: 0.5
min_images: 10
