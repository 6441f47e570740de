name: sampled
_target_: fednas.models.architecture.Sampled
