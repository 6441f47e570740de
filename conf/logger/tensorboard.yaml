name: tensorboard
_target_: fednas.tracking.tensorboard.TensorBoard
