# The personalized comparison at a size for two cores: 3,000 CIFAR-10 images at 16 px.
defaults:
  - override /mode: personalized
  - override /dataset: cifar10
  - override /baseline_model: cnn # ResNet-18 would cost more than the supernet

dataset: { limit: 3000, image_size: 16, augment: { shift: 2, cutout: 0 } }
partition: { clients: 10 }
rounds: 40
eval_every: 20
# Chosen on validation, for each partition, with seed 0.
lr: "${by:${partition.name},{
  label_skew: ${by:${baseline.name},{fednas: 0.1, fedavg: 0.03, local: 0.03, random: 0.03, else: 0.01}},
  else: ${by:${baseline.name},{fednas: 0.1, ditto: 0.03, local: 0.03, perfedavg: 0.003, else: 0.01}}}}"
alpha_lr: 0.01
search: { halves: false } # so that every method trains w on the same images, in as many steps
model: { channels: 8, cells: 3 }

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      baseline: fednas,fedavg,ditto,perfedavg,maml,local,random
      seed: 0,1,2
