# The personalized comparison at a size for two cores: 3,000 CIFAR-10 images at 16 px.
defaults:
  - override /mode: personalized
  - override /dataset: cifar10

dataset: { limit: 3000, image_size: 16, augment: { shift: 2, cutout: 0 } }
partition: { clients: 10 }
rounds: 40
eval_every: 20
alpha_lr: 0.01
model: # ResNet-18 would cost more than the supernet, so the baselines train the small CNN
  name: "${by:${baseline.name},{fednas: supernet, random: derived, else: cnn}}"
  _target_: "fednas.models.${by:${model.name},{supernet: architecture.SearchNetwork, derived: derived.DerivedNetwork, else: baselines.cnn}}"
  channels: 8
  cells: 3

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      baseline: fednas,fedavg,ditto,perfedavg,maml,local,random
      lr: 0.01,0.03,0.1,0.3
      seed: 0,1,2
