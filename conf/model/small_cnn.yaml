name: small_cnn
_target_: fednas.models.baselines.cnn
filters: 16
kernel: 3
hidden: 128
norms: true
